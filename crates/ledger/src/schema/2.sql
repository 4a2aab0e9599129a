-- Applied after 1.sql, to a new ledger as to one of format 1.
alter table ledger add column secret text;          -- the default key for hashing fields
alter table ledger add column first_served bigint;  -- empty hours are marked from this time on

-- A watermark says that what came before it is stored. The lowest of all decides which hours are complete.
create table sources (
    name text primary key,
    kind text not null,                       -- 'ingest' stands for a running command
    watermark bigint not null,                -- apart from its shards
    holds_until bigint,                       -- null while it is configured
    is_started bigint not null default 0,
    start_time bigint,                        -- what came before is not read unasked
    is_paused bigint not null default 0,
    version bigint not null default 0,        -- counts changes that its readers must start over for
    applied bigint not null default 0,        -- the version that a reader last reported on
    problem text,
    seen_at bigint
);

alter table shards add column source text;
alter table shards add column label text;
alter table shards add column witness bytea;
alter table shards add column watermark bigint;
alter table shards add column end_position bytea;
alter table shards add column is_retired bigint not null default 0;
create index shards_by_source on shards (source) where source is not null;

-- Ranges that are neither stored nor to be read: 'history', 'lost' or 'accepted'.
create table skips (
    shard text not null,
    after_position bytea not null,
    last_position bytea not null,
    reason text not null,
    primary key (shard, after_position)
);

-- Asked for, and not yet turned into gaps.
create table backfills (source text not null, from_time bigint not null, to_time bigint not null);

-- Requests that had an idempotency key.
create table requests (key bytea primary key, body bytea not null, outcome text not null, at bigint not null);
create index requests_by_time on requests (at);

-- Followed files that need no second look while they stay as they are.
create table followed_files (
    source text not null,
    name text not null,
    version text not null,
    primary key (source, name)
);

create table hours (
    table_id bigint not null,
    hour bigint not null,
    duplicates bigint not null,
    changed bigint not null,            -- the place of the last publish that touched it
    marked bigint not null default 0,   -- the place that its marker on storage stands for
    edits bigint not null default 0,    -- how often it was rewritten, negated once its marker shows that
    marker text,
    changed_by_other bigint not null default 0,  -- the sequence number of another engine's last change to its rows
    primary key (table_id, hour)
);
create index hours_to_mark on hours (table_id, hour) where changed > marked or edits > 0;

-- Every hour of the table with rows, and each empty one before next_hour, is in hours.
create table hour_cursors (table_id bigint primary key, next_hour bigint not null);

-- Why a table is not being published.
create table problems (table_id bigint primary key, problem text not null);

-- A segment object is deleted once no query that began before its release is running.
create table released (object text primary key, place bigint not null);
create table pins (id text primary key, place bigint, expires_at bigint not null);

-- The layouts and holds that some configuration has set, as JSON.
alter table ledger add column policies text;
alter table file_marks add column writer text;
alter table file_marks add column reading text;
alter table file_marks add column is_followed bigint not null default 0;

-- Hours that a job is about to rewrite, so that their markers are revised even if it is killed.
create table edits (id text not null, table_id bigint not null, hour bigint not null, at bigint not null);

-- Passes that remove same-id rows across a day's hours.
create table days (
    table_id bigint not null,
    day bigint not null,
    place bigint not null,     -- that the last finished pass covered
    begun_at bigint not null,
    is_finished bigint not null,
    primary key (table_id, day)
);

-- Sorted hashes of ids whose events are dropped from now on.
create table erased_ids (table_id bigint not null, id text not null, hashes bytea not null, primary key (table_id, id));

-- The audit record. It outlives its table.
create table erasures (
    id text primary key,
    table_id bigint not null,
    table_name text not null,
    condition text not null,
    requested_by text not null,
    begun_at bigint not null,
    finished_at bigint,
    row_count bigint not null default 0
);

alter table id_runs add column first_place bigint;

-- The history of each table's schema. Only a declared version has its whole JSON Schema.
create table revisions (
    table_id bigint not null,
    version bigint not null,
    at bigint not null,
    origin text not null,
    changes text not null,
    document text,
    primary key (table_id, version)
);

-- Dead letters whose events were taken again.
create table replays (letter bytea primary key, removed_at bigint);

alter table ledger add column catalog text not null default 'sql catalog, namespace events';

-- Days whose markers have changed since the hours were last written as a table.
create table stale_days (day bigint primary key, changes bigint not null);

-- The running servers, on PostgreSQL. Each renews its lease. The oldest says where heavy tables go.
create table nodes (
    id text primary key,
    address text not null,
    expires_at bigint not null,
    pressure bigint not null,
    placements text not null,
    sources text not null      -- those that it is set up to read, separated by spaces
);

-- Rows of a heavy table that its owner has asked another node to encode.
create table shares (id text primary key, node text not null, request bytea, answer text);

-- Each is recorded here before it is put on the storage, so a copy of the ledger lacks the later ones.
create table seals (id text primary key);

-- Dashboards and alert rules, as JSON. A built-in rule that nobody has changed has no body.
create table documents (
    kind text not null,
    name text not null,
    body text,
    state text,
    version bigint not null,
    primary key (kind, name)
);

-- What alerts have yet to tell a webhook.
create table notices (
    id text primary key,
    webhook text not null,
    body text not null,
    attempts bigint not null,
    due_at bigint not null,
    problem text
);
