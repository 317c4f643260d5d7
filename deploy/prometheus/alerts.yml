# The latency limits suit interactive chat; set them from `manyrail bench serve` on your hardware.
groups:
  - name: manyrail
    rules:
      - alert: ManyrailDown
        expr: up{job="manyrail"} == 0 or absent(up{job="manyrail"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server cannot be scraped. Read its log.

      - alert: ManyrailReplicaDown
        # A replica does not come back by itself, so there is nothing to wait for.
        expr: vllm:replica_up == 0
        labels: {severity: critical}
        annotations:
          summary: Replica {{ $labels.engine }} is lost. Read the log, and restart the server.

      - alert: ManyrailStalled
        # No token in 5 minutes, though there was work throughout.
        expr: |
          min_over_time(vllm:num_requests_running[5m]) + min_over_time(vllm:num_requests_waiting[5m]) > 0
          and increase(vllm:generation_tokens_total[5m]) == 0
          and increase(vllm:prompt_tokens_total[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests are held, but no token comes. Check /health, and restart the server.

      - alert: ManyrailRequestsFailing
        # Clients that hang up ("abort") are neither failures nor successes.
        expr: |
          sum without (finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total{finished_reason!="abort"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of sequences fail in the engine. Read its log."

      - alert: ManyrailQueueBacklog
        expr: vllm:num_requests_waiting > vllm:num_requests_running
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sequences wait, more than are running. Add a replica."

      - alert: ManyrailCacheNearlyFull
        expr: avg_over_time(vllm:kv_cache_usage_perc[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is {{ $value | humanizePercentage }} full. Give it more memory.

      - alert: ManyrailPreempting
        expr: rate(vllm:num_preemptions_total[5m]) * 60 > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sequences keep losing their blocks. Enlarge the cache, or lower --max-num-seqs.

      - alert: ManyrailSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 95th percentile of time to first token is over 4 s. Compare queue and prefill time.

      - alert: ManyrailSlowTokens
        expr: histogram_quantile(0.95, rate(vllm:inter_token_latency_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 95th percentile of time between tokens is over 250 ms. Lower --max-num-batched-tokens.
