pools:
  chat:
    workers: ["grpc://127.0.0.1:{50051..50053}"]

models:
  chat:
    checks:
      - {name: same, compare: peers}

workflows:
  upgrade:
    description: Restart each worker, with no failed request.
    params: {model: null}    # each run must give it
    steps:
      - {name: out, drain: {}}
      - {name: restart, exec: {program: restart_worker.py}, timeout_secs: 120}
      - {name: back, resume: {}, timeout_secs: 600}    # it runs the model's checks before any request is sent
      - {name: soak, watch: {secs: 20, max_error_rate: 0.02}}

notifications:
  - {events: [job.failed, worker.quarantined], url_env: SLACK_HOOK, format: slack}
