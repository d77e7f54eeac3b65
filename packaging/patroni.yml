# Patroni's settings for the catalog of a cluster with one parity shard. Every host has the same
# file. Its own name, addresses and passwords are PATRONI_ variables: see docs/cluster.md.
scope: chunkserver

bootstrap:
  dcs:
    # A failover takes about this many seconds.
    ttl: 20
    loop_wait: 2
    retry_timeout: 8
    # A commit returns only once a standby has it, and only such a standby is promoted.
    synchronous_mode: true
    synchronous_mode_strict: true
    # As many as the cluster has parity shards.
    synchronous_node_count: 1
    postgresql:
      use_pg_rewind: true
      parameters:
        # 16 for each gateway, and some to spare.
        max_connections: 200
        password_encryption: scram-sha-256
      pg_hba:
        - local all all peer
        - host all all samenet scram-sha-256
        - host replication replicator samenet scram-sha-256
  initdb:
    - data-checksums
    - encoding: UTF8

postgresql:
  authentication:
    superuser:
      username: postgres
    replication:
      username: replicator
