workflows:
  register:    # these also run when a worker is resumed
    steps:
      - name: inventory
        before: activate
        http: {url_env: INVENTORY_URL, secret_env: INVENTORY_SECRET}
        retries: 3
        timeout_secs: 10
      - name: sign-off
        before: activate
        approval: {message: "Is there a change ticket for this worker?"}
        when: {pool: prod}
