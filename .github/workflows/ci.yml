name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 70
    # Debian, whose package names .ci/run uses. Ubuntu's Chromium is a snap.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run

  # The commands of docs/compose.md, on a real Docker engine with the real base images.
  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    defaults:
      run:
        shell: bash  # with pipefail
    steps:
      - uses: actions/checkout@v4
      - run: docker compose up --wait
      - name: Chat
        run: |
          curl --fail --retry 60 --retry-delay 1 http://127.0.0.1:30001/readiness
          key=$(docker compose exec -T api cat /secrets/admin_key)
          curl --fail-with-body http://127.0.0.1:30001/v1/chat/completions -H "Authorization: Bearer $key" \
            -H 'Content-Type: application/json' -d '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "max_tokens": 20, "temperature": 0}' | grep Paris
      - name: A worker drains itself as it stops
        run: |
          docker compose stop worker-1
          docker compose exec -T api with-secrets corral workers --json |
            jq --exit-status '.workers[] | select(.url == "grpc://worker-1:50051") | .status == "drained"'
      - name: Every service stops cleanly
        run: |
          docker compose stop
          docker compose ps --all --format json | jq --exit-status --slurp 'length > 0 and all(.ExitCode == 0)'
      - if: failure()
        run: docker compose logs --timestamps
      - if: always()
        run: docker compose down --volumes
