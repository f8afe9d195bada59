# A whole fleet: `docker compose up --wait`. See docs/compose.md.
# The admin key: `docker compose exec api cat /secrets/admin_key`.
name: corral

x-service: &service
  init: true
  restart: unless-stopped

x-build: &build
  context: .
  args:  # each is passed on if it is set
    BASE_IMAGE:
    TORCH_INDEX_URL:

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 60s

x-control-plane: &control-plane
  <<: *service
  build: {<<: *build, target: control-plane}
  command: [with-secrets, corral, serve]
  volumes:
    - secrets:/secrets:ro
  healthcheck:
    <<: *health
    test: [CMD, check-health, "http://127.0.0.1:30000/health"]
  depends_on:
    secrets: {condition: service_completed_successfully}
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
  stop_grace_period: 45s

x-control-plane-environment: &control-plane-environment
  CORRAL_HOST: 0.0.0.0
  CORRAL_PORT: "30000"
  CORRAL_DATA_DIR: /data
  CORRAL_SHUTDOWN_GRACE_PERIOD_SECS: "30"
  CORRAL_DATABASE_URL: postgresql://corral@postgres:5432/corral
  CORRAL_DATABASE_PASSWORD_FILE: /secrets/postgres_password
  CORRAL_REDIS_URL: redis://redis:6379
  CORRAL_REDIS_PASSWORD_FILE: /secrets/redis_password
  CORRAL_ADMIN_KEY_FILE: /secrets/admin_key
  CORRAL_SECRET_KEY_FILE: /secrets/secret_key
  CORRAL_FALLBACK_SECRET_KEY_FILE: /secrets/fallback_secret_key  # exists only during a rotation
  CORRAL_API_KEY:  # passed on if it is set

x-worker: &worker
  <<: *service
  build: {<<: *build, target: worker-cpu}
  command: [with-secrets, corral, worker]
  volumes:
    - secrets:/secrets:ro
    - models:/models
  healthcheck:
    <<: *health
    test: [CMD, check-health, "grpc://127.0.0.1:50051"]
    start_period: 30m  # the first start downloads the model
  # Compose stops a service before those it depends on, so all that a drain needs is still there at `down`.
  depends_on:
    api: {condition: service_healthy}
    jobs: {condition: service_healthy}
    router: {condition: service_healthy}
  stop_grace_period: 75s

x-worker-environment: &worker-environment
  CORRAL_MODEL: ${CORRAL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  CORRAL_HOST: 0.0.0.0
  CORRAL_PORT: "50051"
  CORRAL_DEVICE: cpu
  CORRAL_THREADS: ${CORRAL_THREADS:-2}
  CORRAL_SHUTDOWN_GRACE_SECS: "60"
  CORRAL_REGISTER: http://api:30000
  CORRAL_ADMIN_KEY_FILE: /secrets/admin_key
  HF_HOME: /models
  HF_TOKEN:  # passed on if it is set

x-epd-environment: &epd-environment
  <<: *worker-environment
  CORRAL_MODEL: ${CORRAL_VISION_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}

services:
  secrets:
    build: {<<: *build, target: control-plane}
    command: [make-secrets, /secrets]
    network_mode: none
    volumes:
      - secrets:/secrets

  postgres:
    <<: *service
    image: postgres:17
    environment:
      POSTGRES_USER: corral
      POSTGRES_DB: corral
      # The image's entry point reads it as root, and then becomes `postgres`.
      POSTGRES_PASSWORD_FILE: /secrets/postgres_password
    volumes:
      - secrets:/secrets:ro
      - database:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      # Over TCP, since the server that sets up a new database listens only on a socket, and then stops.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, corral]
    depends_on:
      secrets: {condition: service_completed_successfully}
    stop_grace_period: 30s

  redis:
    <<: *service
    image: redis:7.4
    # The owner of the secrets. Redis needs no folder of its own: it saves nothing, as the truth is in PostgreSQL.
    user: "10001:10001"
    command: [redis-server, /secrets/redis.conf, --bind, 0.0.0.0, --port, "6379", --save, ""]
    volumes:
      - secrets:/secrets:ro
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis_password) redis-cli -p 6379 ping | grep -q PONG"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  api:
    <<: *control-plane
    environment:
      <<: *control-plane-environment
      CORRAL_ONLY: api
    ports:
      - 127.0.0.1:${API_PORT:-30000}:30000

  jobs:
    <<: *control-plane
    environment:
      <<: *control-plane-environment
      CORRAL_ONLY: jobs

  router:
    <<: *control-plane
    environment:
      <<: *control-plane-environment
      CORRAL_ONLY: router
    volumes:
      - secrets:/secrets:ro
      # By this folder a new router knows that a killed one is dead. Otherwise drains would wait for that one.
      - router:/data
    ports:
      - 127.0.0.1:${ROUTER_PORT:-30001}:30000

  # Workers advertise their service's name: a container's host name changes each time that it is made.
  worker-1:
    <<: *worker
    environment:
      <<: *worker-environment
      CORRAL_ADVERTISE_URL: grpc://worker-1:50051

  worker-2:
    <<: *worker
    environment:
      <<: *worker-environment
      CORRAL_ADVERTISE_URL: grpc://worker-2:50051

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build: {<<: *build, target: worker-gpu}
    environment:
      <<: *worker-environment
      CORRAL_ADVERTISE_URL: grpc://worker-gpu:50051
      CORRAL_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  # Prefill fetches from encode, and decode from prefill, at the bootstrap port.
  encode:
    <<: *worker
    profiles: [epd]
    environment:
      <<: *epd-environment
      CORRAL_ADVERTISE_URL: grpc://encode:50051
      CORRAL_ROLE: encode
      CORRAL_BOOTSTRAP_PORT: "8998"

  prefill:
    <<: *worker
    profiles: [epd]
    environment:
      <<: *epd-environment
      CORRAL_ADVERTISE_URL: grpc://prefill:50051
      CORRAL_ROLE: prefill
      CORRAL_BOOTSTRAP_PORT: "8998"

  decode:
    <<: *worker
    profiles: [epd]
    environment:
      <<: *epd-environment
      CORRAL_ADVERTISE_URL: grpc://decode:50051
      CORRAL_ROLE: decode

volumes:
  database:
  models:
  router:
  secrets:
