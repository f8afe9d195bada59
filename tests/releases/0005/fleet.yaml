x-zone: &zone {zone: a}
pools:
  chat:
    workers:
      - {url: "http://127.0.0.1:PORT_keyed", api_key_env: ENGINE_KEY, labels: *zone, priority: 60}
      - http://127.0.0.1:PORT_late
  tokens:
    workers: ["grpc://127.0.0.1:PORT_tokens"]
models:
  test-model: {aliases: [default], policy: round_robin}
