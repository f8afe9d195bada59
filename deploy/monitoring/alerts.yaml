# Prometheus alert rules. See docs/observability.md. Set the thresholds of time and queues to suit your models.
groups:
  - name: corral
    rules:
      - alert: CorralTargetDown
        expr: up{job=~"corral.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: it is down, or refuses Prometheus's key"
      - alert: CorralModelNotReady
        expr: max by (model) (corral_model_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot be served. /readiness?model= says why"
      # A model's series end with its last worker, so the rule above cannot see this.
      - alert: CorralModelGone
        expr: max by (model) (max_over_time(corral_model_ready[30m])) == 1 unless on (model) corral_model_ready
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} was served within 30 minutes, and now has no workers"
      - alert: CorralReplicasMissing
        expr: >-
          max by (deployment, role) (corral_deployment_replicas{state="ready"})
          < max by (deployment, role) (corral_deployment_replicas{state="wanted"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} is short of {{ $labels.role }} replicas. `corral deployments` says why"
      - alert: CorralRequestsFailing
        expr: >-
          sum by (model) (rate(corral_requests_total{status=~"5..|429"}[5m]))
          / sum by (model) (rate(corral_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail or are turned away"
      - alert: CorralFirstTokenSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(corral_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 for {{ $labels.model }} waits {{ $value | humanizeDuration }} for a token"
      - alert: CorralRequestsQueued
        expr: corral_requests_queued > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep waiting at a limit of the router {{ $labels.instance }}"
      - alert: CorralWorkersDown
        expr: max by (worker, role, pool, status) (corral_worker_status{status=~"not_ready|failed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has the status {{ $labels.status }}. `corral workers` says why"
      - alert: CorralWorkerQuarantined
        expr: max by (worker, model, check) (corral_worker_failing_check{quarantined="true"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is quarantined: it fails the check {{ $labels.check }} of {{ $labels.model }}"
      - alert: CorralCheckFailing
        expr: max by (worker, model, check) (corral_worker_failing_check{quarantined="false"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} fails the check {{ $labels.check }} of {{ $labels.model }}, and still gets requests"
      # Failures that are too few in a row to open its circuit, and that retries hide from clients.
      - alert: CorralWorkerFailing
        expr: >-
          sum by (worker, role) (rate(corral_leg_faults_total[5m]))
          / sum by (worker, role) (rate(corral_legs_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.worker }} fail"
      # Over 1 s, and 5 times as long as its fastest peer. Only workers with over 20 responses are compared.
      - alert: CorralWorkerSlow
        expr: >-
          sum by (worker, role, model) (increase(corral_leg_wait_seconds_total[10m]))
          / (sum by (worker, role, model) (increase(corral_legs_answered_total[10m])) > 20) > 1
          > on (role, model) group_left () 5 * min by (role, model) (
          sum by (worker, role, model) (increase(corral_leg_wait_seconds_total[10m]))
          / (sum by (worker, role, model) (increase(corral_legs_answered_total[10m])) > 20))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes {{ $value | humanizeDuration }} to begin a response, far longer than its peers"
      # The range bridges a restart of the job runner.
      - alert: CorralDrainStuck
        expr: max by (worker, role, pool) (max_over_time(corral_worker_drain_stuck[2m]))
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is still draining after its job ended, and is not safe to stop"
      # Twice the default deadline. This one needs no job runner.
      - alert: CorralDrainSlow
        expr: max by (worker, role, pool) (max_over_time(corral_worker_status{status="draining"}[2m]))
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has been draining for over an hour"
      - alert: CorralApprovalWaiting
        expr: max(corral_jobs_awaiting_approval) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} job(s) wait for an approval. `corral jobs --state waiting` lists them"
      - alert: CorralNotificationsHeldUp
        expr: max by (receiver) (corral_notification_backlog) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.receiver }} has yet to get {{ $value }} event(s). `corral notifications` says why"
      - alert: CorralCircuitOpen
        expr: max by (worker) (corral_circuit_state) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The circuit of {{ $labels.worker }} has not closed since its requests began to fail"
      - alert: CorralJobsFailing
        expr: sum by (workflow) (increase(corral_jobs_total{state="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.workflow }} job has failed. `corral jobs --state failed` lists it"
      - alert: CorralSnapshotStale
        expr: corral_snapshot_age_seconds > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the database, and acts on the fleet as it last saw it"
      - alert: CorralDatabaseDown
        expr: corral_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the database, so changes get 503. Its log says why"
      - alert: CorralDiscoveryProblem
        expr: max by (scope) (corral_discovery_problems) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Kubernetes discovery has a {{ $labels.scope }} problem. The UI's overview says what to change"
      - alert: CorralWorkerQueueLong
        expr: corral_worker_waiting_requests > 32
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests wait at the worker {{ $labels.instance }}"
