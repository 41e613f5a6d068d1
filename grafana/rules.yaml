# Each alert has an entry under its name in docs/runbook.md. A front and its backend both count a request, so those with
# the label component="backend" are left out wherever requests are counted.
groups:
  - name: decisiond.records
    rules:
      - record: job:decisiond_failures:ratio_rate5m
        expr: >-
          sum by (job) (rate(decisiond_requests_total{component!="backend", code=~"5.."}[5m]))
          / sum by (job) (rate(decisiond_requests_total{component!="backend"}[5m]))
      - record: job:decisiond_failures:ratio_rate30m
        expr: >-
          sum by (job) (rate(decisiond_requests_total{component!="backend", code=~"5.."}[30m]))
          / sum by (job) (rate(decisiond_requests_total{component!="backend"}[30m]))
      - record: job:decisiond_failures:ratio_rate1h
        expr: >-
          sum by (job) (rate(decisiond_requests_total{component!="backend", code=~"5.."}[1h]))
          / sum by (job) (rate(decisiond_requests_total{component!="backend"}[1h]))
      - record: job:decisiond_failures:ratio_rate6h
        expr: >-
          sum by (job) (rate(decisiond_requests_total{component!="backend", code=~"5.."}[6h]))
          / sum by (job) (rate(decisiond_requests_total{component!="backend"}[6h]))
      # A request that a model is not made for, such as one with a picture, is no sign of trouble.
      - record: job_route:decisiond_fallbacks:ratio_rate5m
        expr: >-
          sum by (job, route) (rate(decisiond_fallbacks_total{reason!="cannot_take"}[5m]))
          / sum by (job, route) (rate(decisiond_route_answers_total[5m]))
      # A mean of fewer than 100 answers would wander by itself.
      - record: job_model_type:decisiond_confidence:mean1h
        expr: >-
          sum by (job, model, type) (increase(decisiond_confidence_sum{component!="backend"}[1h]))
          / (sum by (job, model, type) (increase(decisiond_confidence_count{component!="backend"}[1h])) >= 100)

  - name: decisiond.alerts
    rules:
      # The objective is that 99.9% of requests get no 5xx, over 30 days.
      - alert: DecisiondErrorBudgetBurn
        expr: >-
          (job:decisiond_failures:ratio_rate1h > 14.4 * 0.001 and job:decisiond_failures:ratio_rate5m > 14.4 * 0.001)
          or (job:decisiond_failures:ratio_rate6h > 6 * 0.001 and job:decisiond_failures:ratio_rate30m > 6 * 0.001)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Requests are failing fast enough to spend a month's error budget in days.}
      - alert: DecisiondDown
        expr: absent(decisiond_config_reload_failed)
        for: 3m
        labels: {severity: critical}
        annotations: {summary: No gateway can be scraped.}
      - alert: DecisiondNoReadyWorker
        expr: >-
          sum by (job, model) (decisiond_worker_state{state="ready"}) == 0
          and sum by (job, model) (decisiond_model_loaded) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Model {{ $labels.model }} has no ready worker."}
      # A model whose pods are all gone has no workers' series for the alert above to see.
      - alert: DecisiondModelUnreachable
        expr: min by (job, model) (decisiond_breaker_open{component!="backend"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "No gateway can reach model {{ $labels.model }}."}
      - alert: DecisiondWorkerRestartLoop
        expr: sum by (job, instance, model) (increase(decisiond_worker_restarts_total{reason!="outdated"}[15m])) > 3
        labels: {severity: warning}
        annotations: {summary: "Workers of {{ $labels.model }} keep being replaced."}
      - alert: DecisiondQueueSaturated
        expr: max by (job, model) (avg_over_time(decisiond_queue_fill[5m])) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A queue of {{ $labels.model }} is nearly full."}
      - alert: DecisiondSustainedFallback
        expr: job_route:decisiond_fallbacks:ratio_rate5m > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Route {{ $labels.route }} keeps falling back."}
      - alert: DecisiondProbeFailed
        expr: sum by (job, model) (increase(decisiond_worker_restarts_total{reason="probe_failed"}[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: "A worker of {{ $labels.model }} gave a wrong answer to its probe."}
      - alert: DecisiondConfidenceDrift
        expr: >-
          abs(job_model_type:decisiond_confidence:mean1h
          - avg_over_time(job_model_type:decisiond_confidence:mean1h[1d] offset 3h)) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The confidence of {{ $labels.model }} has moved from the last day's."}
      - alert: DecisiondBudgetNearlySpent
        expr: max by (job, tenant) (decisiond_budget_spent_usd) / max by (job, tenant) (decisiond_budget_usd) > 0.9
        labels: {severity: warning}
        annotations: {summary: "Tenant {{ $labels.tenant }} has spent over 90% of its budget."}
      - alert: DecisiondReloadFailed
        expr: max by (job) (decisiond_config_reload_failed) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: A gateway is running an older configuration than its file.}
