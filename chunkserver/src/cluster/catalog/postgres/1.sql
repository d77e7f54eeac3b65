-- The first version of the catalog. A later version is a new file, and this one never changes.

-- Gives the versions of chunks and the ids of intents.
create sequence numbers;

-- Changes when a dump is restored, also into the same database.
create function catalog_home() returns text language sql stable as $$
  select system_identifier || '/' || 'numbers'::regclass::oid from pg_control_system()
$$;

-- Moves the numbers past all that a lost catalog has given. The clock passes those that were given
-- after an earlier restore, when the marks stood still.
create function skip_numbers(mark bigint) returns bigint language sql as $$
  select setval('numbers', greatest(nextval('numbers'), mark + (1::bigint << 32), (extract(epoch from now()) * 1e6)::bigint))
$$;

create table cluster (
  is_only_row boolean primary key default true check (is_only_row),
  schema_version integer not null,
  id bigint not null,
  data_shards integer not null,
  parity_shards integer not null,
  -- Grows about once a second while chunks change. The nodes keep it as their mark.
  epoch bigint not null default 0,
  epoch_began timestamptz not null default now(),
  epoch_number bigint not null default 0,
  home text not null,
  -- The start of the server that was last compared with the marks of most nodes.
  compared_server timestamptz,
  -- Why the catalog is taken for a restored one. Nothing is deleted while this is set.
  doubt text
);

create table nodes (
  id serial primary key,
  pool uuid not null unique,
  url text not null,
  domain text not null,
  state text not null default 'active' check (state in ('active', 'draining', 'failed', 'removed')),
  away_since timestamptz,
  -- It has been away for longer than the repair grace.
  is_overdue boolean not null default false,
  is_gone boolean not null generated always as (is_overdue or state in ('failed', 'removed')) stored,
  capacity_bytes bigint not null,
  -- The blob up to which a pass has queued its shards for repair, and when the last pass ended.
  -- Without that time a pass is wanted at once, because some node's state has changed.
  queued_to uuid,
  queued_at timestamptz default now(),
  -- The blob up to which its shards have been compared with the node.
  scrubbed_to uuid,
  scrub_due timestamptz not null default now()
);

create table chunks (
  key bytea primary key,
  version bigint not null,
  length bigint not null,
  crc32c integer not null,
  modified timestamptz not null,
  attributes bytea not null,
  extents bytea not null,
  rewrite_due timestamptz
);
create index on chunks (rewrite_due) where rewrite_due is not null;

-- One row for each lock on keys. The holder of the lock changes it.
create table totals (
  slot integer primary key,
  chunks bigint not null default 0,
  bytes bigint not null default 0
) with (fillfactor = 50);
insert into totals (slot) select generate_series(0, 511);

create table blobs (
  id uuid primary key,
  length bigint not null,
  data_shards integer not null,
  parity_shards integer not null,
  -- The lengths of all extents that lie in it.
  used_bytes bigint not null default 0 check (used_bytes >= 0),
  dead_since timestamptz,
  rewrite_due timestamptz
);
create index on blobs (dead_since) where dead_since is not null;
create index on blobs (rewrite_due) where rewrite_due is not null and dead_since is null;

create table uses (
  blob uuid,
  key bytea,
  primary key (blob, key)
);

create table shards (
  blob uuid,
  shard integer,
  node integer not null,
  intent bigint not null,
  is_lost boolean not null default false,
  primary key (blob, shard)
);
create index on shards (node, blob);
create index on shards (blob) where is_lost;

-- Shards that are being written.
create table intents (
  id bigint primary key default nextval('numbers'),
  blob uuid not null,
  nodes integer[] not null,
  expires timestamptz not null
);

create table leases (
  name bytea,
  token uuid,
  expires timestamptz not null,
  primary key (name, token)
);
create index on leases (token);

create table repairs (
  blob uuid primary key,
  -- How many more shards it can lose, or -1 if it has lost too many.
  spare integer not null,
  due timestamptz not null default now(),
  failures integer not null default 0
);
create index on repairs (spare, due);

-- Shards to delete from their nodes.
create table garbage (
  node integer,
  blob uuid,
  intent bigint,
  due timestamptz not null,
  primary key (node, blob, intent)
);
create index on garbage (node, due);
