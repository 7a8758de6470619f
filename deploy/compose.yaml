# To host:  DTF_PUBLIC_URL=https://HOST:4461 docker compose up -d server
#           docker compose exec server dtf room create NAME
# To lend:  DTF_SERVER=https://HOST:4461 DTF_TOKEN=dtf_lender_... docker compose up -d worker
# The variables can also stand in a .env beside this file.
name: dtf

services:
  server:
    build: {context: .., dockerfile: deploy/Dockerfile.server}
    image: dtf-server
    restart: unless-stopped
    ports: ["4461:4461"]
    environment:
      DTF_PUBLIC_URL: ${DTF_PUBLIC_URL:-https://localhost:4461}
    volumes: ["server:/data"]

  # This lends the CPU: NVIDIA's runtime mounts over a part of /proc, after which no sandbox can start in a container.
  # To lend GPUs, run the worker on the host, and its jobs in containers: dtf worker --isolation docker
  worker:
    profiles: [lend]
    build: {context: .., dockerfile: deploy/Dockerfile.worker}
    image: dtf-worker
    restart: unless-stopped
    init: true
    # For jobs to save, and for that to be uploaded.
    stop_grace_period: 15m
    environment:
      DTF_SERVER: ${DTF_SERVER:-https://server:4461}
      DTF_TOKEN: ${DTF_TOKEN:-}
      DTF_DEVICES: cpu
    volumes: ["worker:/data"]
    # Jobs run under bubblewrap in here, which keeps them from the token. These let it make its namespaces.
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

volumes:
  server:
  worker:
