-- Begins a restore, in new tables. Each row that the log has is staged with the rank of its record.

set local idle_in_transaction_session_timeout = 0;
set local enable_seqscan = on;
set local enable_hashjoin = on;
set local enable_mergejoin = on;
set local work_mem = '64MB';
set local maintenance_work_mem = '256MB';

-- A chunk without a version has been deleted, and so has a blob without a length.
create temporary table staged_chunks (
  rank bigint, key bytea, version bigint, length bigint, crc32c integer, modified timestamptz,
  attributes bytea, extents bytea
) on commit drop;
create temporary table staged_blobs (
  rank bigint, id uuid, length bigint, data_shards integer, nodes integer[], intents bigint[], lost boolean[]
) on commit drop;
create temporary table staged_garbage (node integer, blob uuid, intent bigint) on commit drop;
create temporary table expected_totals (chunks bigint, bytes bigint) on commit drop;
