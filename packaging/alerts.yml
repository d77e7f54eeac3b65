# Example Prometheus alert rules. They assume that the scrape job is called "chunkserver".
groups:
  - name: chunkserver
    rules:
      - alert: ChunkserverDown
        expr: up{job="chunkserver"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: ChunkserverDataLoss
        expr: chunkserver_health{health="data_loss"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has chunks beyond repair."
          description: List them with `chunkserver ls --lost`, then put them again or remove them.
      - alert: ChunkserverReadOnly
        expr: chunkserver_health{health="read_only"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has too few drives to take writes."
      - alert: ChunkserverNoRedundancy
        expr: chunkserver_failures_tolerated == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "One more drive failure on {{ $labels.instance }} loses data."
      - alert: ChunkserverDegraded
        expr: chunkserver_health{health="degraded"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} lacks a drive, or has data that is short of shards."
      - alert: ChunkserverRebuildStuck
        expr: >-
          chunkserver_background_running{work="rebuild"} == 1
          and changes(chunkserver_background_done_bytes[30m]) == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The rebuild on {{ $labels.instance }} makes no progress; it may need a spare."
      - alert: ChunkserverNoDomainMayFail
        expr: chunkserver_domain_failures_tolerated == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} would not survive the loss of a failure domain."
          description: "`chunkserver status` says why, and what to do."
      - alert: ChunkserverScrubOverdue
        expr: chunkserver_scrub_overdue == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "No scrub of {{ $labels.instance }} has ended for twice its interval."
      - alert: ChunkserverClocksDisagree
        expr: abs(chunkserver_clock_gap_seconds) >= 86400
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.instance }} and the store's differ by a day or more."
          description: "Correct the host's clock. If it is right, run `chunkserver clock --accept`."
      # Gateways report their background work too.
      - alert: ChunkserverWorkerKeepsFailing
        expr: chunkserver_worker_state{state="failing"} == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: 'The background work "{{ $labels.worker }}" of {{ $labels.instance }} keeps failing.'
          description: "`chunkserver status` shows its error."
      - alert: ChunkserverAuditLogHasGaps
        expr: increase(chunkserver_audit_lost_lines_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The audit log of {{ $labels.instance }} is losing lines."
          description: "Its disk is full, slow or hangs. `chunkserver status` shows the error."
      - alert: ChunkserverDriveUnwell
        expr: >-
          chunkserver_drive_state{state=~"slow|missing|failed"}
          * on (instance, job, drive) group_left (serial) chunkserver_drive_info == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Drive {{ $labels.drive }} ({{ $labels.serial }}) of {{ $labels.instance }}
            is {{ $labels.state }}.
      - alert: ChunkserverDriveErrors
        expr: increase(chunkserver_drive_errors_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} of {{ $labels.instance }} fails requests."
      - alert: ChunkserverNearlyFull
        expr: chunkserver_used_bytes / chunkserver_capacity_bytes > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizePercentage }} full."
      - alert: ChunkserverQuotaNearlyFull
        expr: chunkserver_s3_quota_used_bytes / chunkserver_s3_quota_bytes > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The buckets {{ $labels.pattern }} use {{ $value | humanizePercentage }} of their quota."
          description: "`chunkserver bucket ls` shows what each holds."
      - alert: ChunkserverReplicationFails
        expr: chunkserver_s3_replication_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Versions of {{ $labels.bucket }} cannot be sent to the remote {{ $labels.remote }}."
          description: "`chunkserver remote ls` shows the error."
      - alert: ChunkserverReplicationLags
        expr: chunkserver_s3_replication_backlog_age_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "The second copy of {{ $labels.bucket }} is {{ $value | humanizeDuration }} behind."
          description: "See that its rules are enabled, and that the link can carry what is written to it."
      - alert: ChunkserverReplicationBacklogIsLarge
        expr: chunkserver_s3_replication_backlog > 1e6
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize }} versions of {{ $labels.bucket }} have no second copy yet."
          description: "`chunkserver remote ls` shows the backlog and any error."
      - alert: ChunkserverSlowProcess
        expr: >-
          rate(chunkserver_request_seconds_total{stage="process"}[10m])
          / ignoring (stage) rate(chunkserver_requests_total[10m]) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Each {{ $labels.kind }} on {{ $labels.instance }} is slow away from the drives."
          description: Look for swapping or a lack of CPU with `chunkserver doctor`.
      - alert: ChunkserverCallsFail
        expr: >-
          sum by (instance, job, code)
          (rate(chunkserver_grpc_requests_total{code=~"Unavailable|DataLoss|Internal|ResourceExhausted"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.instance }} keep failing with {{ $labels.code }}."
      # 501 is the answer to a call that is not supported.
      - alert: ChunkserverS3RequestsFail
        expr: >-
          sum by (instance, job, status)
          (rate(chunkserver_s3_requests_total{status=~"5..",status!="501"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "S3 requests to {{ $labels.instance }} keep failing with {{ $labels.status }}."

  # Every gateway reports the whole cluster.
  - name: chunkserver-cluster
    rules:
      - alert: ChunkserverCatalogDown
        expr: chunkserver_cluster_catalog_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the catalog, so all its calls fail."

      - alert: ChunkserverCatalogInDoubt
        expr: max by (job) (chunkserver_cluster_catalog_in_doubt) == 1
        labels: { severity: critical }
        annotations:
          summary: "The catalog is a copy or is behind the log on the nodes, so all calls fail."
          description: "`chunkserver cluster status` says what to do."

      - alert: ChunkserverClusterDataLoss
        expr: max by (job) (chunkserver_cluster_lost_chunks) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Chunks of the cluster lack too many shards to be read."
          description: "`chunkserver cluster status` says what to do."

      - alert: ChunkserverClusterNoRedundancy
        expr: min by (job) (chunkserver_cluster_failures_tolerated) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "One more host failure makes data unreadable."
          description: "`chunkserver cluster status` says what to do."

      - alert: ChunkserverClusterReadOnly
        expr: chunkserver_cluster_health{health="read_only"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} reaches too few hosts to take writes."

      - alert: ChunkserverClusterUnavailable
        expr: chunkserver_cluster_health{health="unavailable"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read some data, or its catalog takes no commits."
          description: "`chunkserver cluster status` says what to do."

      - alert: ChunkserverNodeAway
        expr: max by (job, node, url) (chunkserver_cluster_node_state{state=~"away|impaired"}) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} ({{ $labels.url }}) does not answer, or cannot read all its data."

      - alert: ChunkserverRepairsWait
        expr: min by (job) (chunkserver_cluster_repairs) > 0
        for: 24h
        labels: { severity: warning }
        annotations:
          summary: "Blobs have waited for repair for a day."
          description: "`chunkserver cluster status` says what to do."

      - alert: ChunkserverUnclaimedBlobs
        expr: max by (job) (chunkserver_cluster_unclaimed_blobs) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The nodes hold blobs that the catalog does not know. They may be puts that it has lost."
          description: "`chunkserver cluster unclaimed` lists them."

      - alert: ChunkserverClusterNearlyFull
        expr: max by (job) (chunkserver_cluster_live_bytes / chunkserver_cluster_capacity_bytes) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The cluster is {{ $value | humanizePercentage }} full."
