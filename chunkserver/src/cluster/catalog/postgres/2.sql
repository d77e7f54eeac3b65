-- The store's clock.

create table clock (
  is_only_row boolean primary key default true check (is_only_row),
  -- Microseconds since 1970. Null until a gateway starts the clock at its host's time.
  micros bigint,
  -- The last gateway whose host disagreed with the clock, and what both clocks said then.
  stray_name text,
  stray_host_micros bigint,
  stray_micros bigint
);

-- The epoch last began with the newest write. Finding that in `chunks` would read the whole table.
insert into clock (micros) values ((
  select extract(epoch from least(epoch_began, now())) * 1e6 from cluster where exists (select from chunks)
));
