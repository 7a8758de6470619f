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
    volumes: ["worker:/data"]
    # Jobs run under bubblewrap in here, which keeps them from the token. These let it make its namespaces.
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    # To lend the CPU, leave this out.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  server:
  worker:
