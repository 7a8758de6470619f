# For training on NVIDIA GPUs. The host needs a driver and the NVIDIA Container Toolkit.
#   docker build -t dtf .
#   docker run --rm --gpus all --ipc host --user "$(id -u):$(id -g)" -v "$PWD:/project" dtf launch train.py
# Under rootless Docker, leave out --user.
FROM python:3.12-slim

# Torch's wheel brings CUDA, NCCL and Triton. torch.compile needs g++, and NCCL needs libibverbs for RDMA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH=2.13.0
RUN pip install --no-cache-dir "torch==$TORCH"
WORKDIR /src
COPY . .
RUN pip install --no-cache-dir ".[torch,examples]"

USER 1000
WORKDIR /project
# Under --user there is no home and no user name, which torch's caches ask for.
ENV HOME=/tmp USER=dtf NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["dtf"]
CMD ["doctor"]
