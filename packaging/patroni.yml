# Patroni's settings for the catalog of a cluster with one parity shard. Every host has the same
# file. Its own name, addresses and passwords are PATRONI_ variables: see docs/cluster-setup.md.
scope: chunkserver

# These count only when the catalog is made. Later, change them with `patronictl edit-config`.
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
        # How much WAL a standby may miss. Patroni 3 drops the replication slot of a standby that
        # has been away for `ttl`, and a new primary has no old slots, so slots do not keep it.
        wal_keep_size: 16GB
        # A standby that is stuck cannot fill the primary's disk through its slot.
        max_slot_wal_keep_size: 16GB
        # A standby that has lost power counts as streaming for this long.
        wal_sender_timeout: 15s
        ssl: 'on'
        ssl_cert_file: /etc/postgresql/host.pem
        ssl_key_file: /etc/postgresql/host.key
      pg_hba:
        - local all all peer
        - hostssl all all samenet scram-sha-256
        - hostssl replication replicator samenet scram-sha-256
  initdb:
    - data-checksums
    - encoding: UTF8

postgresql:
  authentication:
    superuser:
      username: postgres
    replication:
      username: replicator
