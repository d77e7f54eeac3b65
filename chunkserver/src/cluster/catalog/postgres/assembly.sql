-- Ends a restore: fills the tables from the staged rows.

-- Building an index afterwards is much quicker than keeping it up to date.
create temporary table rebuilt on commit drop as
select coalesce('alter table ' || indrelid::regclass || ' drop constraint ' || conname,
    'drop index ' || indexrelid::regclass) as dropping,
  coalesce('alter table ' || indrelid::regclass || ' add ' || pg_get_constraintdef(pg_constraint.oid),
    pg_get_indexdef(indexrelid)) as making
from pg_index left join pg_constraint on conindid = indexrelid
where indrelid in ('chunks'::regclass, 'blobs'::regclass, 'uses'::regclass, 'shards'::regclass);
do $$ declare step text; begin
  for step in select dropping from rebuilt loop execute step; end loop;
end $$;

insert into chunks
select key, version, length, crc32c, modified, attributes, extents,
  case when octet_length(extents) / 36 > 16 + (length >> 20) then now() end
from (select distinct on (key) * from staged_chunks order by key, rank) newest where version is not null;

create temporary table found_blobs on commit drop as
select * from (select distinct on (id) * from staged_blobs order by id, rank) newest where length is not null;

-- An extent has 36 bytes: the id of its blob, an offset, a length and a CRC. A run of zeros has the nil id.
create temporary table found_uses on commit drop as
select blob, key, sum(bytes)::bigint as bytes
from (select key, extents || '' as list from chunks offset 0) unpacked,
  generate_series(0, octet_length(list) / 36 - 1) number,
  lateral (select encode(substring(list from 36 * number + 1 for 16), 'hex')::uuid as blob,
    ('x' || encode(substring(list from 36 * number + 25 for 8), 'hex'))::bit(64)::bigint as bytes) extent
where blob <> '00000000-0000-0000-0000-000000000000' group by blob, key;
analyze found_blobs, found_uses;

with broken as (select key from found_uses where not exists (select from found_blobs where id = blob)),
unused as (delete from found_uses where key in (select key from broken))
delete from chunks where key in (select key from broken);

create temporary table found_totals on commit drop as
select *, exists (select from expected_totals where (chunks, bytes) = (found.chunks, found.bytes)) as is_complete
from (select count(*) as chunks, coalesce(sum(length), 0)::bigint as bytes from chunks) found;

insert into uses select blob, key from found_uses;

-- If records are missing, one of them may have held the chunk that uses a blob.
delete from found_blobs
where not (select is_complete from found_totals) and not exists (select from found_uses where blob = id);

insert into blobs
select id, length, data_shards, cardinality(nodes) - data_shards, coalesce(bytes, 0),
  case when bytes is null then now() end,
  case when 2 * bytes < length and length > 131072 then now() end
from found_blobs left join (select blob, sum(bytes) as bytes from found_uses group by blob) used on blob = id;

insert into shards
select id, number - 1, nodes[number], intents[number], lost[number]
from found_blobs, generate_subscripts(nodes, 1) number;

do $$ declare step text; begin
  for step in select making from rebuilt loop execute step; end loop;
end $$;
analyze chunks, blobs, uses, shards;

-- The log has these rows already.
alter table garbage_shards disable trigger logged;
insert into garbage_shards (node, blob, intent, due, record)
select distinct node, blob, intent, now(), 0 from staged_garbage staged
where (select is_complete from found_totals) and node in (select id from nodes)
  and not exists (select from shards where (blob, node, intent) = (staged.blob, staged.node, staged.intent));
alter table garbage_shards enable trigger logged;

truncate outbox;
