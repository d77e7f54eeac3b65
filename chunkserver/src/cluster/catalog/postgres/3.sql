-- The log on the nodes, unclaimed shards, and moves.

create table log (
  is_only_row boolean primary key default true check (is_only_row),
  -- Grows with each change of `state`, which is the message `LogState`.
  revision bigint not null default 0,
  state bytea not null default '',
  -- From the state: the last record that is on the nodes, and the last whose garbage may be deleted.
  published bigint not null default 0,
  collectable bigint not null default 0,
  -- The server that was admitted last, its tables, and the first number that it gave.
  server bigint,
  tables text,
  first_number bigint not null default 0,
  -- No entry of the outbox is below this, so reads pass over the rows that a vacuum has yet to remove.
  floor bigint not null default 0
);

-- Changes when a dump is restored or a database is copied, and not at a restart or a failover.
create function catalog_tables() returns text language sql stable as $$
  select concat_ws('/', system_identifier, current_database(), 'numbers'::regclass::oid) from pg_control_system()
$$;

-- A catalog that was taken for a restored one has to be accepted.
insert into log (tables) select (select catalog_tables() from cluster where doubt is null and home = catalog_home());
alter table cluster drop epoch, drop epoch_began, drop epoch_number, drop home, drop compared_server, drop doubt;
drop function catalog_home, skip_numbers;

-- Where gateways find the cluster's own catalog. While this is empty, any address will do.
create table home (
  address text primary key,
  listed timestamptz not null default now()
);

-- The rows that have changed since the last record: a chunk by its key, a blob, or garbage with
-- its node and intent. An entry without any of these stands for what every record carries.
create table outbox (
  -- The id of its transaction.
  entry bigint not null default pg_current_xact_id()::text::bigint,
  made timestamptz not null default now(),
  key bytea,
  blob uuid,
  node integer,
  intent bigint,
  -- What the change has added to the totals.
  chunks bigint not null default 0,
  bytes bigint not null default 0,
  -- What it has added to the sums of an S3 bucket: to its size, and to all as the message `CountList`.
  bucket bytea,
  bucket_size bigint,
  bucket_counts bytea
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);
create index on outbox (entry);
insert into outbox (chunks, bytes) select sum(chunks), sum(bytes) from totals;
drop table totals;

-- The sums of S3's buckets, as of the last record. The first snapshot counts the chunks that are there now.
create table bucket_totals (
  counter integer,
  bucket bytea,
  amount bigint not null,
  primary key (counter, bucket)
) with (fillfactor = 50);

-- The same, of the chunks that a count has passed. They replace `bucket_totals` at its end.
create table bucket_recount (like bucket_totals including all);

-- The records that are not settled yet.
create table records (
  number bigint primary key,
  id bigint not null,
  oldest_change timestamptz,
  -- Null once it has been copied to nodes.
  body bytea
);
alter table records alter body set storage external;

-- Each statement of the first schema that changes shards names this table. So under its new name,
-- a gateway that was paused during the migration can make no change that the log would miss.
alter table garbage rename to garbage_shards;
-- The first record that names it.
alter table garbage_shards add record bigint;

alter table nodes
  -- It may lack shards, until its scrub has ended.
  add is_suspect boolean not null default false,
  add scrub_round integer not null default 0;

create function log_garbage() returns trigger language plpgsql as $$
  begin insert into outbox (blob, node, intent) values (new.blob, new.node, new.intent); return null; end
$$;
create trigger logged after insert on garbage_shards for each row execute function log_garbage();

create function log_blob() returns trigger language plpgsql as $$
  begin insert into outbox (blob) values (new.blob); return null; end
$$;
create trigger logged after update on shards for each row execute function log_blob();

create function log_setup() returns trigger language plpgsql as $$
  begin insert into outbox default values; return null; end
$$;
create trigger logged after update of data_shards, parity_shards on cluster for each row execute function log_setup();
create trigger logged after insert or update of url, domain, state on nodes for each row execute function log_setup();
create trigger logged_suspicion after update of is_suspect on nodes for each row
  when (old.is_suspect <> new.is_suspect) execute function log_setup();

-- Shards on the nodes that nothing names, and whose blobs do not exist.
create table unclaimed (
  blob uuid,
  node integer,
  intent bigint,
  primary key (blob, node, intent)
);
create index on unclaimed (node, blob);

alter table repairs add move_from integer, add move_to integer;

create table gateways (
  id bigint primary key,
  host_name text not null,
  reached integer[] not null,
  problem text not null,
  started timestamptz not null default now(),
  seen timestamptz not null default now()
);

-- Work that one gateway at a time does.
create table turns (
  name text primary key,
  taken timestamptz not null default now()
);
