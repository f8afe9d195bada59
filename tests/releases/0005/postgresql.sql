SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.api_keys (
    id text NOT NULL,
    hash text NOT NULL,
    name text NOT NULL,
    role text NOT NULL,
    models text NOT NULL,
    hint text NOT NULL,
    created_at double precision NOT NULL,
    created_by text NOT NULL,
    expires_at double precision,
    revoked_at double precision,
    revision bigint NOT NULL
);
CREATE TABLE public.discovery_problems (
    title text NOT NULL,
    scope text NOT NULL,
    detail text NOT NULL
);
CREATE TABLE public.events (
    id bigint NOT NULL,
    at double precision NOT NULL,
    kind text NOT NULL,
    message text NOT NULL,
    actor text NOT NULL,
    worker_id text,
    job_id text
);
CREATE SEQUENCE public.events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.events_id_seq OWNED BY public.events.id;
CREATE TABLE public.job_items (
    job_id text NOT NULL,
    kind text NOT NULL,
    "position" integer NOT NULL,
    item text NOT NULL
);
CREATE TABLE public.jobs (
    number bigint NOT NULL,
    id text NOT NULL,
    workflow text NOT NULL,
    worker_id text,
    worker_url text,
    generation integer,
    params text NOT NULL,
    state text NOT NULL,
    steps text NOT NULL,
    error text,
    epoch integer NOT NULL,
    holder text,
    due_at double precision,
    created_at double precision NOT NULL,
    finished_at double precision,
    parent_id text
);
CREATE SEQUENCE public.jobs_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.jobs_number_seq OWNED BY public.jobs.number;
CREATE TABLE public.leases (
    name text NOT NULL,
    holder text NOT NULL,
    lease_until double precision NOT NULL
);
CREATE TABLE public.models (
    id text NOT NULL,
    settings text NOT NULL,
    source text DEFAULT 'api'::text NOT NULL
);
CREATE TABLE public.pod_workers (
    worker_id text NOT NULL,
    pod_uid text NOT NULL,
    spec text NOT NULL
);
CREATE TABLE public.registry (
    id integer NOT NULL,
    revision bigint NOT NULL
);
CREATE TABLE public.routers (
    id text NOT NULL,
    address text NOT NULL,
    revision bigint NOT NULL,
    lease_until double precision NOT NULL
);
CREATE TABLE public.sessions (
    hash text NOT NULL,
    sealed_key text NOT NULL,
    expires_at double precision NOT NULL
);
CREATE TABLE public.tokenizers (
    hash text NOT NULL,
    bundle bytea NOT NULL,
    stored_at double precision NOT NULL
);
CREATE TABLE public.traffic (
    worker_id text NOT NULL,
    router_id text NOT NULL,
    in_flight integer NOT NULL,
    requests_total bigint NOT NULL,
    circuit text NOT NULL,
    error text
);
CREATE TABLE public.usage (
    slot bigint NOT NULL,
    counts text NOT NULL
);
CREATE TABLE public.workers (
    id text NOT NULL,
    identity text NOT NULL,
    source text NOT NULL,
    created_at double precision NOT NULL,
    revision bigint NOT NULL,
    spec text NOT NULL,
    sealed_key text,
    generation integer NOT NULL,
    lifecycle text NOT NULL,
    job_error text,
    drain_reason text,
    drain_revision bigint,
    cut boolean NOT NULL,
    facts text,
    health_error text,
    past_requests bigint NOT NULL,
    api_key_env text,
    flushed_at double precision
);
ALTER TABLE ONLY public.events ALTER COLUMN id SET DEFAULT nextval('public.events_id_seq'::regclass);
ALTER TABLE ONLY public.jobs ALTER COLUMN number SET DEFAULT nextval('public.jobs_number_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('0005');
INSERT INTO public.api_keys VALUES ('eac756eb-ea02-4647-91e4-0fd94bb70ef0', '9aa2aa86ab8f48be25720de83ff4fca085c92c2e47ff2b200140c299b28753bd', 'valid', 'inference', '[]', 'ds2Q', 1798279971.2783227, 'anonymous', NULL, NULL, 23);
INSERT INTO public.api_keys VALUES ('23aedd44-edf0-4af8-af20-b55e6d003e09', '7d056d55de35eab7c23efad4b9ac3409d870ce44e9a09026ab999207652b56d6', 'revoked', 'inference', '[]', 'eGVY', 1798279971.3194864, 'anonymous', NULL, 1798279971.363228, 25);
INSERT INTO public.events VALUES (1, 1798279968.412017, 'fleet.applied', 'A fleet from the file was applied: 1 added', 'anonymous', NULL, 'fc744def-d94f-413d-bbf6-36410687d455');
INSERT INTO public.events VALUES (2, 1798279968.4983084, 'worker.added', 'http://127.0.0.1:PORT_pruned was added', 'anonymous', 'fb11718e-ebdc-4225-80db-383e7662ad87', 'e1309c1c-3806-4fbb-a622-8a941f1de5f3');
INSERT INTO public.events VALUES (3, 1798279968.6682222, 'job.succeeded', 'register of http://127.0.0.1:PORT_pruned succeeded', 'system', 'fb11718e-ebdc-4225-80db-383e7662ad87', 'e1309c1c-3806-4fbb-a622-8a941f1de5f3');
INSERT INTO public.events VALUES (4, 1798279968.873317, 'job.succeeded', 'apply succeeded', 'system', NULL, 'fc744def-d94f-413d-bbf6-36410687d455');
INSERT INTO public.events VALUES (5, 1798279968.9597893, 'worker.added', 'http://127.0.0.1:PORT_bulk was added', 'anonymous', '52b6e94b-3381-4168-a415-15dd70e6d28d', '65218b6d-ff19-41f3-a38c-549a82702047');
INSERT INTO public.events VALUES (6, 1798279969.0797777, 'job.succeeded', 'register of http://127.0.0.1:PORT_bulk succeeded', 'system', '52b6e94b-3381-4168-a415-15dd70e6d28d', '65218b6d-ff19-41f3-a38c-549a82702047');
INSERT INTO public.events VALUES (7, 1798279969.1444075, 'fleet.maintenance', 'A rolling drain of 1 worker(s) was started', 'anonymous', NULL, '7b948cb0-76a3-4552-bd05-a67a4206f95c');
INSERT INTO public.events VALUES (8, 1798279969.1682558, 'worker.draining', 'http://127.0.0.1:PORT_bulk is draining: upgrade', 'anonymous', '52b6e94b-3381-4168-a415-15dd70e6d28d', '21dc2460-5fe0-4832-a203-4d3f8831831e');
INSERT INTO public.events VALUES (9, 1798279969.2230945, 'worker.drained', 'http://127.0.0.1:PORT_bulk is drained and safe to stop', 'system', '52b6e94b-3381-4168-a415-15dd70e6d28d', NULL);
INSERT INTO public.events VALUES (10, 1798279969.2722313, 'job.succeeded', 'drain of http://127.0.0.1:PORT_bulk succeeded', 'system', '52b6e94b-3381-4168-a415-15dd70e6d28d', '21dc2460-5fe0-4832-a203-4d3f8831831e');
INSERT INTO public.events VALUES (11, 1798279969.4762716, 'job.succeeded', 'maintain succeeded', 'system', NULL, '7b948cb0-76a3-4552-bd05-a67a4206f95c');
INSERT INTO public.events VALUES (12, 1798279969.533055, 'worker.added', 'http://127.0.0.1:PORT_held was added', 'anonymous', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', '5ff0b1db-3fcb-4eb5-a282-5209579abcdb');
INSERT INTO public.events VALUES (13, 1798279969.6365783, 'job.succeeded', 'register of http://127.0.0.1:PORT_held succeeded', 'system', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', '5ff0b1db-3fcb-4eb5-a282-5209579abcdb');
INSERT INTO public.events VALUES (14, 1798279969.6954958, 'worker.draining', 'http://127.0.0.1:PORT_held is draining: do not resume', 'anonymous', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', 'dbde5934-4edc-4c77-871e-8c52210448b1');
INSERT INTO public.events VALUES (15, 1798279969.7481675, 'worker.drained', 'http://127.0.0.1:PORT_held is drained and safe to stop', 'system', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', NULL);
INSERT INTO public.events VALUES (16, 1798279969.7989979, 'job.succeeded', 'drain of http://127.0.0.1:PORT_held succeeded', 'system', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', 'dbde5934-4edc-4c77-871e-8c52210448b1');
INSERT INTO public.events VALUES (17, 1798279969.8704028, 'worker.added', 'http://127.0.0.1:PORT_rekeyed was added', 'anonymous', 'e305fed2-4db7-4941-8f82-ea919d690acc', '6d050591-1560-49e0-992b-887f8022904e');
INSERT INTO public.events VALUES (18, 1798279969.9990866, 'job.succeeded', 'register of http://127.0.0.1:PORT_rekeyed succeeded', 'system', 'e305fed2-4db7-4941-8f82-ea919d690acc', '6d050591-1560-49e0-992b-887f8022904e');
INSERT INTO public.events VALUES (19, 1798279970.0928183, 'worker.updated', 'http://127.0.0.1:PORT_rekeyed was updated (api_key)', 'anonymous', 'e305fed2-4db7-4941-8f82-ea919d690acc', 'c69208fd-a151-426e-9ea5-dbddc66996ca');
INSERT INTO public.events VALUES (20, 1798279970.2758863, 'fleet.applied', 'A fleet from the file was applied: 3 added, 1 removed, 1 models', 'anonymous', NULL, 'ff808610-fd42-485f-8d1f-8c522ab906aa');
INSERT INTO public.events VALUES (21, 1798279970.323494, 'worker.added', 'http://127.0.0.1:PORT_keyed was added', 'anonymous', '1a37f220-2415-4260-8b00-3cd350eb8be1', '212b06d7-136e-4f6a-83eb-9e06c50f5329');
INSERT INTO public.events VALUES (22, 1798279970.323494, 'worker.added', 'http://127.0.0.1:PORT_late was added', 'anonymous', 'cf8d33a1-8d88-4d26-8ee5-904396dfdbbf', '288355cb-8b45-4468-b742-d934e4d6fccf');
INSERT INTO public.events VALUES (23, 1798279970.323494, 'worker.added', 'grpc://127.0.0.1:PORT_tokens was added', 'anonymous', '3ec4c04f-7ede-4b4e-a1c5-7e1697ed6980', '90735533-4ac2-421c-a338-6dd1e3fc029a');
INSERT INTO public.events VALUES (24, 1798279970.7455268, 'job.succeeded', 'register of http://127.0.0.1:PORT_keyed succeeded', 'system', '1a37f220-2415-4260-8b00-3cd350eb8be1', '212b06d7-136e-4f6a-83eb-9e06c50f5329');
INSERT INTO public.events VALUES (25, 1798279970.81807, 'job.succeeded', 'register of grpc://127.0.0.1:PORT_tokens succeeded', 'system', '3ec4c04f-7ede-4b4e-a1c5-7e1697ed6980', '90735533-4ac2-421c-a338-6dd1e3fc029a');
INSERT INTO public.events VALUES (26, 1798279971.030988, 'worker.removing', 'http://127.0.0.1:PORT_pruned is being removed: no longer listed in the file', 'anonymous', 'fb11718e-ebdc-4225-80db-383e7662ad87', '8e00b785-19b2-4c47-9678-d527dd769b94');
INSERT INTO public.events VALUES (27, 1798279971.1039686, 'worker.drained', 'http://127.0.0.1:PORT_pruned is drained and safe to stop', 'system', 'fb11718e-ebdc-4225-80db-383e7662ad87', NULL);
INSERT INTO public.events VALUES (28, 1798279971.1687577, 'worker.removed', 'http://127.0.0.1:PORT_pruned was removed', 'system', 'fb11718e-ebdc-4225-80db-383e7662ad87', '8e00b785-19b2-4c47-9678-d527dd769b94');
INSERT INTO public.events VALUES (29, 1798279971.1687577, 'job.succeeded', 'remove of http://127.0.0.1:PORT_pruned succeeded', 'system', 'fb11718e-ebdc-4225-80db-383e7662ad87', '8e00b785-19b2-4c47-9678-d527dd769b94');
INSERT INTO public.events VALUES (30, 1798279971.2783227, 'key.created', 'The inference key ''valid'' was made', 'anonymous', NULL, NULL);
INSERT INTO public.events VALUES (31, 1798279971.3194864, 'key.created', 'The inference key ''revoked'' was made', 'anonymous', NULL, NULL);
INSERT INTO public.events VALUES (32, 1798279971.363228, 'key.revoked', 'The inference key ''revoked'' was revoked', 'anonymous', NULL, NULL);
INSERT INTO public.job_items VALUES ('7b948cb0-76a3-4552-bd05-a67a4206f95c', 'selected', 0, '"52b6e94b-3381-4168-a415-15dd70e6d28d"');
INSERT INTO public.jobs VALUES (2, 'e1309c1c-3806-4fbb-a622-8a941f1de5f3', 'register', 'fb11718e-ebdc-4225-80db-383e7662ad87', 'http://127.0.0.1:PORT_pruned', 1, '{}', 'succeeded', '{"detect_connection":{"state":"succeeded","attempts":1,"started_at":1798279968.5614753,"finished_at":1798279968.5863981,"output":{"url":"http://127.0.0.1:PORT_pruned"}},"detect_backend":{"state":"succeeded","attempts":1,"started_at":1798279968.5863981,"finished_at":1798279968.6081295,"output":{"runtime_type":"generic"}},"probe_model_info":{"state":"succeeded","attempts":1,"started_at":1798279968.6081295,"finished_at":1798279968.6299007,"output":{"models":[{"id":"pruned","context_length":4096}],"version":null,"device":null,"kernels":null,"handoff":null,"pixels":{}}},"expand_ranks":{"state":"succeeded","attempts":1,"started_at":1798279968.6299007,"finished_at":1798279968.6385665,"output":{"dp_size":null}},"load_tokenizer":{"state":"succeeded","attempts":1,"started_at":1798279968.6385665,"finished_at":1798279968.6464245,"output":{}},"apply_policies":{"state":"succeeded","attempts":1,"started_at":1798279968.6464245,"finished_at":1798279968.6556222,"output":{"pruned":"cache_and_load"}},"activate":{"state":"succeeded","attempts":1,"started_at":1798279968.6556222,"finished_at":1798279968.6682222,"output":{"models":["pruned"]}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279968.4983084, 1798279968.6682222, 'fc744def-d94f-413d-bbf6-36410687d455');
INSERT INTO public.jobs VALUES (1, 'fc744def-d94f-413d-bbf6-36410687d455', 'apply', NULL, NULL, NULL, '{"source":"file","actor":"anonymous","added":1,"changed":0,"removed":0,"models":0}', 'succeeded', '{"apply_model_settings":{"state":"succeeded","attempts":1,"started_at":1798279968.4551988,"finished_at":1798279968.4779427,"output":{"models":0}},"expand_workers":{"state":"succeeded","attempts":1,"started_at":1798279968.4779427,"finished_at":1798279968.4983084,"output":{"jobs":1}},"await_first_tries":{"state":"succeeded","attempts":1,"started_at":1798279968.4983084,"finished_at":1798279968.5594847},"prune_workers":{"state":"succeeded","attempts":1,"started_at":1798279968.5594847,"finished_at":1798279968.5777185,"output":{"jobs":0}},"await_children":{"state":"succeeded","attempts":2,"started_at":1798279968.5777185,"finished_at":1798279968.873317,"output":{"succeeded":1}}}', NULL, 3, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279968.412017, 1798279968.873317, NULL);
INSERT INTO public.jobs VALUES (3, '65218b6d-ff19-41f3-a38c-549a82702047', 'register', '52b6e94b-3381-4168-a415-15dd70e6d28d', 'http://127.0.0.1:PORT_bulk', 1, '{}', 'succeeded', '{"detect_connection":{"state":"succeeded","attempts":1,"started_at":1798279968.978565,"finished_at":1798279968.9954615,"output":{"url":"http://127.0.0.1:PORT_bulk"}},"detect_backend":{"state":"succeeded","attempts":1,"started_at":1798279968.9954615,"finished_at":1798279969.023904,"output":{"runtime_type":"generic"}},"probe_model_info":{"state":"succeeded","attempts":1,"started_at":1798279969.023904,"finished_at":1798279969.0362122,"output":{"models":[{"id":"bulk","context_length":4096}],"version":null,"device":null,"kernels":null,"handoff":null,"pixels":{}}},"expand_ranks":{"state":"succeeded","attempts":1,"started_at":1798279969.0362122,"finished_at":1798279969.050391,"output":{"dp_size":null}},"load_tokenizer":{"state":"succeeded","attempts":1,"started_at":1798279969.050391,"finished_at":1798279969.069439,"output":{}},"apply_policies":{"state":"succeeded","attempts":1,"started_at":1798279969.069439,"finished_at":1798279969.073045,"output":{"bulk":"cache_and_load"}},"activate":{"state":"succeeded","attempts":1,"started_at":1798279969.073045,"finished_at":1798279969.0797777,"output":{"models":["bulk"]}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279968.9597893, 1798279969.0797777, NULL);
INSERT INTO public.jobs VALUES (5, '21dc2460-5fe0-4832-a203-4d3f8831831e', 'drain', '52b6e94b-3381-4168-a415-15dd70e6d28d', 'http://127.0.0.1:PORT_bulk', 2, '{"timeout_secs":1800.0,"force":false,"reason":"upgrade"}', 'succeeded', '{"await_requests":{"state":"succeeded","attempts":1,"started_at":1798279969.2174084,"finished_at":1798279969.249708,"output":{"in_flight":0}},"cut_requests":{"state":"skipped"},"confirm_drained":{"state":"succeeded","attempts":1,"started_at":1798279969.249708,"finished_at":1798279969.2722313,"output":{"revision":5}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279969.1682558, 1798279969.2722313, '7b948cb0-76a3-4552-bd05-a67a4206f95c');
INSERT INTO public.jobs VALUES (4, '7b948cb0-76a3-4552-bd05-a67a4206f95c', 'maintain', NULL, NULL, NULL, '{"request":{"timeout_secs":null,"force":false,"reason":"upgrade","action":"drain","pool":"serviced","labels":{},"worker_ids":null,"max_unavailable":null},"actor":"anonymous"}', 'succeeded', '{"take_turns":{"state":"succeeded","attempts":1,"started_at":1798279969.156462,"finished_at":1798279969.1682558,"output":{"workers":1}},"await_children":{"state":"succeeded","attempts":2,"started_at":1798279969.1682558,"finished_at":1798279969.4762716,"output":{"succeeded":1}}}', NULL, 3, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279969.1444075, 1798279969.4762716, NULL);
INSERT INTO public.jobs VALUES (7, 'dbde5934-4edc-4c77-871e-8c52210448b1', 'drain', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', 'http://127.0.0.1:PORT_held', 2, '{"timeout_secs":1800.0,"force":false,"reason":"do not resume"}', 'succeeded', '{"await_requests":{"state":"succeeded","attempts":2,"started_at":1798279969.7154613,"finished_at":1798279969.7860656,"output":{"in_flight":0}},"cut_requests":{"state":"skipped"},"confirm_drained":{"state":"succeeded","attempts":1,"started_at":1798279969.7860656,"finished_at":1798279969.7989979,"output":{"revision":9}}}', NULL, 3, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279969.6954958, 1798279969.7989979, NULL);
INSERT INTO public.jobs VALUES (6, '5ff0b1db-3fcb-4eb5-a282-5209579abcdb', 'register', 'e720d372-ba5f-4515-a8d6-a6fad8f59a19', 'http://127.0.0.1:PORT_held', 1, '{}', 'succeeded', '{"detect_connection":{"state":"succeeded","attempts":1,"started_at":1798279969.5485353,"finished_at":1798279969.574335,"output":{"url":"http://127.0.0.1:PORT_held"}},"detect_backend":{"state":"succeeded","attempts":1,"started_at":1798279969.574335,"finished_at":1798279969.602217,"output":{"runtime_type":"generic"}},"probe_model_info":{"state":"succeeded","attempts":1,"started_at":1798279969.602217,"finished_at":1798279969.6192925,"output":{"models":[{"id":"held","context_length":4096}],"version":null,"device":null,"kernels":null,"handoff":null,"pixels":{}}},"expand_ranks":{"state":"succeeded","attempts":1,"started_at":1798279969.6192925,"finished_at":1798279969.6231759,"output":{"dp_size":null}},"load_tokenizer":{"state":"succeeded","attempts":1,"started_at":1798279969.6231759,"finished_at":1798279969.6275368,"output":{}},"apply_policies":{"state":"succeeded","attempts":1,"started_at":1798279969.6275368,"finished_at":1798279969.6304018,"output":{"held":"cache_and_load"}},"activate":{"state":"succeeded","attempts":1,"started_at":1798279969.6304018,"finished_at":1798279969.6365783,"output":{"models":["held"]}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279969.533055, 1798279969.6365783, NULL);
INSERT INTO public.jobs VALUES (8, '6d050591-1560-49e0-992b-887f8022904e', 'register', 'e305fed2-4db7-4941-8f82-ea919d690acc', 'http://127.0.0.1:PORT_rekeyed', 1, '{}', 'succeeded', '{"detect_connection":{"state":"succeeded","attempts":1,"started_at":1798279969.9008892,"finished_at":1798279969.9134998,"output":{"url":"http://127.0.0.1:PORT_rekeyed"}},"detect_backend":{"state":"succeeded","attempts":1,"started_at":1798279969.9134998,"finished_at":1798279969.9370148,"output":{"runtime_type":"generic"}},"probe_model_info":{"state":"succeeded","attempts":1,"started_at":1798279969.9370148,"finished_at":1798279969.9647393,"output":{"models":[{"id":"rekeyed","context_length":4096}],"version":null,"device":null,"kernels":null,"handoff":null,"pixels":{}}},"expand_ranks":{"state":"succeeded","attempts":1,"started_at":1798279969.9647393,"finished_at":1798279969.972157,"output":{"dp_size":null}},"load_tokenizer":{"state":"succeeded","attempts":1,"started_at":1798279969.972157,"finished_at":1798279969.9808438,"output":{}},"apply_policies":{"state":"succeeded","attempts":1,"started_at":1798279969.9808438,"finished_at":1798279969.9838214,"output":{"rekeyed":"cache_and_load"}},"activate":{"state":"succeeded","attempts":1,"started_at":1798279969.9838214,"finished_at":1798279969.9990866,"output":{"models":["rekeyed"]}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279969.8704028, 1798279969.9990866, NULL);
INSERT INTO public.jobs VALUES (12, '288355cb-8b45-4468-b742-d934e4d6fccf', 'register', 'cf8d33a1-8d88-4d26-8ee5-904396dfdbbf', 'http://127.0.0.1:PORT_late', 1, '{}', 'waiting', '{"detect_connection":{"state":"waiting","attempts":3,"started_at":1798279970.4024587,"due_at":1798279972.3464897,"note":"cannot connect: connection refused"},"detect_backend":{},"probe_model_info":{},"expand_ranks":{},"load_tokenizer":{},"apply_policies":{},"activate":{}}', NULL, 3, '07b0f0ac-4063-4ece-a614-4c360b8979be', 1798279972.3464897, 1798279970.323494, NULL, 'ff808610-fd42-485f-8d1f-8c522ab906aa');
INSERT INTO public.jobs VALUES (9, 'c69208fd-a151-426e-9ea5-dbddc66996ca', 'update', 'e305fed2-4db7-4941-8f82-ea919d690acc', 'http://127.0.0.1:PORT_rekeyed', 2, '{"probe":true}', 'waiting', '{"detect_connection":{"state":"waiting","attempts":4,"started_at":1798279970.239461,"due_at":1798279974.1811316,"note":"cannot connect: connection refused"},"detect_backend":{},"probe_model_info":{},"expand_ranks":{},"load_tokenizer":{},"apply_policies":{},"activate":{}}', NULL, 4, '07b0f0ac-4063-4ece-a614-4c360b8979be', 1798279974.1811316, 1798279970.0928183, NULL, NULL);
INSERT INTO public.jobs VALUES (10, 'ff808610-fd42-485f-8d1f-8c522ab906aa', 'apply', NULL, NULL, NULL, '{"source":"file","actor":"anonymous","added":3,"changed":0,"removed":1,"models":1}', 'waiting', '{"apply_model_settings":{"state":"succeeded","attempts":1,"started_at":1798279970.295674,"finished_at":1798279970.3050518,"output":{"models":1}},"expand_workers":{"state":"succeeded","attempts":1,"started_at":1798279970.3050518,"finished_at":1798279970.323494,"output":{"jobs":3}},"await_first_tries":{"state":"succeeded","attempts":3,"started_at":1798279970.323494,"finished_at":1798279971.014845},"prune_workers":{"state":"succeeded","attempts":1,"started_at":1798279971.014845,"finished_at":1798279971.030988,"output":{"jobs":1}},"await_children":{"state":"waiting","attempts":4,"started_at":1798279971.030988,"due_at":1798279972.261331,"note":"1 of 4 jobs left; http://127.0.0.1:PORT_late: cannot connect: connection refused"}}', NULL, 6, '07b0f0ac-4063-4ece-a614-4c360b8979be', 1798279972.261331, 1798279970.2758863, NULL, NULL);
INSERT INTO public.jobs VALUES (11, '212b06d7-136e-4f6a-83eb-9e06c50f5329', 'register', '1a37f220-2415-4260-8b00-3cd350eb8be1', 'http://127.0.0.1:PORT_keyed', 1, '{}', 'succeeded', '{"detect_connection":{"state":"succeeded","attempts":1,"started_at":1798279970.381483,"finished_at":1798279970.4688544,"output":{"url":"http://127.0.0.1:PORT_keyed"}},"detect_backend":{"state":"succeeded","attempts":1,"started_at":1798279970.4688544,"finished_at":1798279970.532918,"output":{"runtime_type":"generic"}},"probe_model_info":{"state":"succeeded","attempts":1,"started_at":1798279970.532918,"finished_at":1798279970.5756168,"output":{"models":[{"id":"test-model","context_length":4096}],"version":null,"device":null,"kernels":null,"handoff":null,"pixels":{}}},"expand_ranks":{"state":"succeeded","attempts":1,"started_at":1798279970.5756168,"finished_at":1798279970.6069014,"output":{"dp_size":null}},"load_tokenizer":{"state":"succeeded","attempts":1,"started_at":1798279970.6069014,"finished_at":1798279970.6298738,"output":{}},"apply_policies":{"state":"succeeded","attempts":1,"started_at":1798279970.6298738,"finished_at":1798279970.695201,"output":{"test-model":"round_robin"}},"activate":{"state":"succeeded","attempts":1,"started_at":1798279970.695201,"finished_at":1798279970.7455268,"output":{"models":["test-model"]}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279970.323494, 1798279970.7455268, 'ff808610-fd42-485f-8d1f-8c522ab906aa');
INSERT INTO public.jobs VALUES (13, '90735533-4ac2-421c-a338-6dd1e3fc029a', 'register', '3ec4c04f-7ede-4b4e-a1c5-7e1697ed6980', 'grpc://127.0.0.1:PORT_tokens', 1, '{}', 'succeeded', '{"detect_connection":{"state":"succeeded","attempts":1,"started_at":1798279970.404299,"finished_at":1798279970.4701564,"output":{"url":"grpc://127.0.0.1:PORT_tokens"}},"detect_backend":{"state":"succeeded","attempts":1,"started_at":1798279970.4701564,"finished_at":1798279970.5082464,"output":{"runtime_type":"tokenspeed"}},"probe_model_info":{"state":"succeeded","attempts":1,"started_at":1798279970.5082464,"finished_at":1798279970.5744352,"output":{"models":[{"id":"tokens","context_length":512,"tokenizer_path":"/nowhere/weights","eos_tokens":[2],"vocab_size":259,"takes_images":false}],"version":"1.2","device":"cuda:1","kernels":null,"handoff":{"style":"rooms","has_encoders":true},"pixels":{"dtype":"bfloat16","can_share":true}}},"expand_ranks":{"state":"succeeded","attempts":1,"started_at":1798279970.5744352,"finished_at":1798279970.6179786,"output":{"dp_size":4}},"load_tokenizer":{"state":"succeeded","attempts":1,"started_at":1798279970.6179786,"finished_at":1798279970.72129,"output":{"tokens":{"hash":"2226496fa4d9f3b25891072f01b37edb66e52dd7156b45a7e7e0cd3016d5ea14","source":"worker"}}},"apply_policies":{"state":"succeeded","attempts":1,"started_at":1798279970.72129,"finished_at":1798279970.7716947,"output":{"tokens":"cache_and_load"}},"activate":{"state":"succeeded","attempts":1,"started_at":1798279970.7716947,"finished_at":1798279970.81807,"output":{"models":["tokens"]}}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279970.323494, 1798279970.81807, 'ff808610-fd42-485f-8d1f-8c522ab906aa');
INSERT INTO public.jobs VALUES (14, '8e00b785-19b2-4c47-9678-d527dd769b94', 'remove', 'fb11718e-ebdc-4225-80db-383e7662ad87', 'http://127.0.0.1:PORT_pruned', 2, '{"timeout_secs":1800.0,"force":false,"reason":"no longer listed in the file"}', 'succeeded', '{"await_requests":{"state":"succeeded","attempts":1,"started_at":1798279971.0856032,"finished_at":1798279971.1236837,"output":{"in_flight":0}},"cut_requests":{"state":"skipped"},"confirm_drained":{"state":"succeeded","attempts":1,"started_at":1798279971.1236837,"finished_at":1798279971.151264,"output":{"revision":20}},"delete_worker":{"state":"succeeded","attempts":1,"started_at":1798279971.151264,"finished_at":1798279971.1687577}}', NULL, 2, '07b0f0ac-4063-4ece-a614-4c360b8979be', NULL, 1798279971.030988, 1798279971.1687577, 'ff808610-fd42-485f-8d1f-8c522ab906aa');
INSERT INTO public.models VALUES ('test-model', '{"policy":"round_robin","aliases":["default"],"max_image_tiles":null,"parameters":null}', 'file');
INSERT INTO public.registry VALUES (1, 25);
INSERT INTO public.tokenizers VALUES ('2226496fa4d9f3b25891072f01b37edb66e52dd7156b45a7e7e0cd3016d5ea14', '\x85b3636861745f74656d706c6174652e6a696e6a61c4c47b2520666f72206d65737361676520696e206d6573736167657320257d7b7b20273c7c696d5f73746172747c3e27202b206d6573736167655b27726f6c65275d202b20275c6e27202b206d6573736167655b27636f6e74656e74275d202b20273c7c696d5f656e647c3e5c6e27207d7d7b2520656e64666f7220257d7b25206966206164645f67656e65726174696f6e5f70726f6d707420257d7b7b20273c7c696d5f73746172747c3e617373697374616e745c6e27207d7d7b2520656e64696620257dab636f6e6669672e6a736f6ec502ca7b0a20202261726368697465637475726573223a205b0a20202020224c6c616d61466f7243617573616c4c4d220a20205d2c0a202022617474656e74696f6e5f62696173223a2066616c73652c0a202022617474656e74696f6e5f64726f706f7574223a20302e302c0a202022626f735f746f6b656e5f6964223a20312c0a2020226474797065223a2022666c6f61743332222c0a202022656f735f746f6b656e5f6964223a20322c0a202022686561645f64696d223a2031362c0a20202268696464656e5f616374223a202273696c75222c0a20202268696464656e5f73697a65223a2036342c0a202022696e697469616c697a65725f72616e6765223a20302e322c0a202022696e7465726d6564696174655f73697a65223a203132382c0a2020226d61785f706f736974696f6e5f656d62656464696e6773223a20323034382c0a2020226d6c705f62696173223a2066616c73652c0a2020226d6f64656c5f74797065223a20226c6c616d61222c0a2020226e756d5f617474656e74696f6e5f6865616473223a20342c0a2020226e756d5f68696464656e5f6c6179657273223a20322c0a2020226e756d5f6b65795f76616c75655f6865616473223a20322c0a2020227061645f746f6b656e5f6964223a20302c0a202022707265747261696e696e675f7470223a20312c0a202022726d735f6e6f726d5f657073223a2031652d30362c0a202022726f70655f706172616d6574657273223a207b0a2020202022726f70655f7468657461223a2031303030302e302c0a2020202022726f70655f74797065223a202264656661756c74220a20207d2c0a2020227469655f776f72645f656d62656464696e6773223a2066616c73652c0a2020227472616e73666f726d6572735f76657273696f6e223a2022352e32372e31222c0a2020227573655f6361636865223a20747275652c0a202022766f6361625f73697a65223a203235390a7d0ab667656e65726174696f6e5f636f6e6669672e6a736f6ec4d87b0a2020225f66726f6d5f6d6f64656c5f636f6e666967223a20747275652c0a202022626f735f746f6b656e5f6964223a20312c0a202022656f735f746f6b656e5f6964223a20322c0a2020226f75747075745f617474656e74696f6e73223a2066616c73652c0a2020226f75747075745f68696464656e5f737461746573223a2066616c73652c0a2020227061645f746f6b656e5f6964223a20302c0a2020227472616e73666f726d6572735f76657273696f6e223a2022352e32372e31222c0a2020227573655f6361636865223a20747275650a7d0aae746f6b656e697a65722e6a736f6ec516bb7b0a20202276657273696f6e223a2022312e30222c0a2020227472756e636174696f6e223a206e756c6c2c0a20202270616464696e67223a206e756c6c2c0a20202261646465645f746f6b656e73223a205b0a202020207b0a202020202020226964223a20302c0a20202020202022636f6e74656e74223a20223c7c656e646f66746578747c3e222c0a2020202020202273696e676c655f776f7264223a2066616c73652c0a202020202020226c7374726970223a2066616c73652c0a20202020202022727374726970223a2066616c73652c0a202020202020226e6f726d616c697a6564223a2066616c73652c0a202020202020227370656369616c223a20747275650a202020207d2c0a202020207b0a202020202020226964223a20312c0a20202020202022636f6e74656e74223a20223c7c696d5f73746172747c3e222c0a2020202020202273696e676c655f776f7264223a2066616c73652c0a202020202020226c7374726970223a2066616c73652c0a20202020202022727374726970223a2066616c73652c0a202020202020226e6f726d616c697a6564223a2066616c73652c0a202020202020227370656369616c223a20747275650a202020207d2c0a202020207b0a202020202020226964223a20322c0a20202020202022636f6e74656e74223a20223c7c696d5f656e647c3e222c0a2020202020202273696e676c655f776f7264223a2066616c73652c0a202020202020226c7374726970223a2066616c73652c0a20202020202022727374726970223a2066616c73652c0a202020202020226e6f726d616c697a6564223a2066616c73652c0a202020202020227370656369616c223a20747275650a202020207d0a20205d2c0a2020226e6f726d616c697a6572223a206e756c6c2c0a2020227072655f746f6b656e697a6572223a207b0a202020202274797065223a2022427974654c6576656c222c0a20202020226164645f7072656669785f7370616365223a2066616c73652c0a20202020227472696d5f6f666673657473223a20747275652c0a20202020227573655f7265676578223a20747275650a20207d2c0a202022706f73745f70726f636573736f72223a207b0a202020202274797065223a202254656d706c61746550726f63657373696e67222c0a202020202273696e676c65223a205b0a2020202020207b0a20202020202020202253657175656e6365223a207b0a20202020202020202020226964223a202241222c0a2020202020202020202022747970655f6964223a20300a20202020202020207d0a2020202020207d0a202020205d2c0a202020202270616972223a205b0a2020202020207b0a20202020202020202253657175656e6365223a207b0a20202020202020202020226964223a202241222c0a2020202020202020202022747970655f6964223a20300a20202020202020207d0a2020202020207d2c0a2020202020207b0a20202020202020202253657175656e6365223a207b0a20202020202020202020226964223a202242222c0a2020202020202020202022747970655f6964223a20310a20202020202020207d0a2020202020207d0a202020205d2c0a20202020227370656369616c5f746f6b656e73223a207b7d0a20207d2c0a2020226465636f646572223a207b0a202020202274797065223a2022427974654c6576656c222c0a20202020226164645f7072656669785f7370616365223a20747275652c0a20202020227472696d5f6f666673657473223a20747275652c0a20202020227573655f7265676578223a20747275650a20207d2c0a2020226d6f64656c223a207b0a202020202274797065223a2022425045222c0a202020202264726f706f7574223a206e756c6c2c0a2020202022756e6b5f746f6b656e223a206e756c6c2c0a2020202022636f6e74696e75696e675f737562776f72645f707265666978223a206e756c6c2c0a2020202022656e645f6f665f776f72645f737566666978223a206e756c6c2c0a2020202022667573655f756e6b223a2066616c73652c0a2020202022627974655f66616c6c6261636b223a2066616c73652c0a202020202269676e6f72655f6d6572676573223a2066616c73652c0a2020202022766f636162223a207b0a202020202020223c7c656e646f66746578747c3e223a20302c0a202020202020223c7c696d5f73746172747c3e223a20312c0a202020202020223c7c696d5f656e647c3e223a20322c0a2020202020202221223a20332c0a202020202020225c22223a20342c0a2020202020202223223a20352c0a2020202020202224223a20362c0a2020202020202225223a20372c0a2020202020202226223a20382c0a2020202020202227223a20392c0a2020202020202228223a2031302c0a2020202020202229223a2031312c0a202020202020222a223a2031322c0a202020202020222b223a2031332c0a202020202020222c223a2031342c0a202020202020222d223a2031352c0a202020202020222e223a2031362c0a202020202020222f223a2031372c0a2020202020202230223a2031382c0a2020202020202231223a2031392c0a2020202020202232223a2032302c0a2020202020202233223a2032312c0a2020202020202234223a2032322c0a2020202020202235223a2032332c0a2020202020202236223a2032342c0a2020202020202237223a2032352c0a2020202020202238223a2032362c0a2020202020202239223a2032372c0a202020202020223a223a2032382c0a202020202020223b223a2032392c0a202020202020223c223a2033302c0a202020202020223d223a2033312c0a202020202020223e223a2033322c0a202020202020223f223a2033332c0a2020202020202240223a2033342c0a2020202020202241223a2033352c0a2020202020202242223a2033362c0a2020202020202243223a2033372c0a2020202020202244223a2033382c0a2020202020202245223a2033392c0a2020202020202246223a2034302c0a2020202020202247223a2034312c0a2020202020202248223a2034322c0a2020202020202249223a2034332c0a202020202020224a223a2034342c0a202020202020224b223a2034352c0a202020202020224c223a2034362c0a202020202020224d223a2034372c0a202020202020224e223a2034382c0a202020202020224f223a2034392c0a2020202020202250223a2035302c0a2020202020202251223a2035312c0a2020202020202252223a2035322c0a2020202020202253223a2035332c0a2020202020202254223a2035342c0a2020202020202255223a2035352c0a2020202020202256223a2035362c0a2020202020202257223a2035372c0a2020202020202258223a2035382c0a2020202020202259223a2035392c0a202020202020225a223a2036302c0a202020202020225b223a2036312c0a202020202020225c5c223a2036322c0a202020202020225d223a2036332c0a202020202020225e223a2036342c0a202020202020225f223a2036352c0a2020202020202260223a2036362c0a2020202020202261223a2036372c0a2020202020202262223a2036382c0a2020202020202263223a2036392c0a2020202020202264223a2037302c0a2020202020202265223a2037312c0a2020202020202266223a2037322c0a2020202020202267223a2037332c0a2020202020202268223a2037342c0a2020202020202269223a2037352c0a202020202020226a223a2037362c0a202020202020226b223a2037372c0a202020202020226c223a2037382c0a202020202020226d223a2037392c0a202020202020226e223a2038302c0a202020202020226f223a2038312c0a2020202020202270223a2038322c0a2020202020202271223a2038332c0a2020202020202272223a2038342c0a2020202020202273223a2038352c0a2020202020202274223a2038362c0a2020202020202275223a2038372c0a2020202020202276223a2038382c0a2020202020202277223a2038392c0a2020202020202278223a2039302c0a2020202020202279223a2039312c0a202020202020227a223a2039322c0a202020202020227b223a2039332c0a202020202020227c223a2039342c0a202020202020227d223a2039352c0a202020202020227e223a2039362c0a20202020202022c2a1223a2039372c0a20202020202022c2a2223a2039382c0a20202020202022c2a3223a2039392c0a20202020202022c2a4223a203130302c0a20202020202022c2a5223a203130312c0a20202020202022c2a6223a203130322c0a20202020202022c2a7223a203130332c0a20202020202022c2a8223a203130342c0a20202020202022c2a9223a203130352c0a20202020202022c2aa223a203130362c0a20202020202022c2ab223a203130372c0a20202020202022c2ac223a203130382c0a20202020202022c2ae223a203130392c0a20202020202022c2af223a203131302c0a20202020202022c2b0223a203131312c0a20202020202022c2b1223a203131322c0a20202020202022c2b2223a203131332c0a20202020202022c2b3223a203131342c0a20202020202022c2b4223a203131352c0a20202020202022c2b5223a203131362c0a20202020202022c2b6223a203131372c0a20202020202022c2b7223a203131382c0a20202020202022c2b8223a203131392c0a20202020202022c2b9223a203132302c0a20202020202022c2ba223a203132312c0a20202020202022c2bb223a203132322c0a20202020202022c2bc223a203132332c0a20202020202022c2bd223a203132342c0a20202020202022c2be223a203132352c0a20202020202022c2bf223a203132362c0a20202020202022c380223a203132372c0a20202020202022c381223a203132382c0a20202020202022c382223a203132392c0a20202020202022c383223a203133302c0a20202020202022c384223a203133312c0a20202020202022c385223a203133322c0a20202020202022c386223a203133332c0a20202020202022c387223a203133342c0a20202020202022c388223a203133352c0a20202020202022c389223a203133362c0a20202020202022c38a223a203133372c0a20202020202022c38b223a203133382c0a20202020202022c38c223a203133392c0a20202020202022c38d223a203134302c0a20202020202022c38e223a203134312c0a20202020202022c38f223a203134322c0a20202020202022c390223a203134332c0a20202020202022c391223a203134342c0a20202020202022c392223a203134352c0a20202020202022c393223a203134362c0a20202020202022c394223a203134372c0a20202020202022c395223a203134382c0a20202020202022c396223a203134392c0a20202020202022c397223a203135302c0a20202020202022c398223a203135312c0a20202020202022c399223a203135322c0a20202020202022c39a223a203135332c0a20202020202022c39b223a203135342c0a20202020202022c39c223a203135352c0a20202020202022c39d223a203135362c0a20202020202022c39e223a203135372c0a20202020202022c39f223a203135382c0a20202020202022c3a0223a203135392c0a20202020202022c3a1223a203136302c0a20202020202022c3a2223a203136312c0a20202020202022c3a3223a203136322c0a20202020202022c3a4223a203136332c0a20202020202022c3a5223a203136342c0a20202020202022c3a6223a203136352c0a20202020202022c3a7223a203136362c0a20202020202022c3a8223a203136372c0a20202020202022c3a9223a203136382c0a20202020202022c3aa223a203136392c0a20202020202022c3ab223a203137302c0a20202020202022c3ac223a203137312c0a20202020202022c3ad223a203137322c0a20202020202022c3ae223a203137332c0a20202020202022c3af223a203137342c0a20202020202022c3b0223a203137352c0a20202020202022c3b1223a203137362c0a20202020202022c3b2223a203137372c0a20202020202022c3b3223a203137382c0a20202020202022c3b4223a203137392c0a20202020202022c3b5223a203138302c0a20202020202022c3b6223a203138312c0a20202020202022c3b7223a203138322c0a20202020202022c3b8223a203138332c0a20202020202022c3b9223a203138342c0a20202020202022c3ba223a203138352c0a20202020202022c3bb223a203138362c0a20202020202022c3bc223a203138372c0a20202020202022c3bd223a203138382c0a20202020202022c3be223a203138392c0a20202020202022c3bf223a203139302c0a20202020202022c480223a203139312c0a20202020202022c481223a203139322c0a20202020202022c482223a203139332c0a20202020202022c483223a203139342c0a20202020202022c484223a203139352c0a20202020202022c485223a203139362c0a20202020202022c486223a203139372c0a20202020202022c487223a203139382c0a20202020202022c488223a203139392c0a20202020202022c489223a203230302c0a20202020202022c48a223a203230312c0a20202020202022c48b223a203230322c0a20202020202022c48c223a203230332c0a20202020202022c48d223a203230342c0a20202020202022c48e223a203230352c0a20202020202022c48f223a203230362c0a20202020202022c490223a203230372c0a20202020202022c491223a203230382c0a20202020202022c492223a203230392c0a20202020202022c493223a203231302c0a20202020202022c494223a203231312c0a20202020202022c495223a203231322c0a20202020202022c496223a203231332c0a20202020202022c497223a203231342c0a20202020202022c498223a203231352c0a20202020202022c499223a203231362c0a20202020202022c49a223a203231372c0a20202020202022c49b223a203231382c0a20202020202022c49c223a203231392c0a20202020202022c49d223a203232302c0a20202020202022c49e223a203232312c0a20202020202022c49f223a203232322c0a20202020202022c4a0223a203232332c0a20202020202022c4a1223a203232342c0a20202020202022c4a2223a203232352c0a20202020202022c4a3223a203232362c0a20202020202022c4a4223a203232372c0a20202020202022c4a5223a203232382c0a20202020202022c4a6223a203232392c0a20202020202022c4a7223a203233302c0a20202020202022c4a8223a203233312c0a20202020202022c4a9223a203233322c0a20202020202022c4aa223a203233332c0a20202020202022c4ab223a203233342c0a20202020202022c4ac223a203233352c0a20202020202022c4ad223a203233362c0a20202020202022c4ae223a203233372c0a20202020202022c4af223a203233382c0a20202020202022c4b0223a203233392c0a20202020202022c4b1223a203234302c0a20202020202022c4b2223a203234312c0a20202020202022c4b3223a203234322c0a20202020202022c4b4223a203234332c0a20202020202022c4b5223a203234342c0a20202020202022c4b6223a203234352c0a20202020202022c4b7223a203234362c0a20202020202022c4b8223a203234372c0a20202020202022c4b9223a203234382c0a20202020202022c4ba223a203234392c0a20202020202022c4bb223a203235302c0a20202020202022c4bc223a203235312c0a20202020202022c4bd223a203235322c0a20202020202022c4be223a203235332c0a20202020202022c4bf223a203235342c0a20202020202022c580223a203235352c0a20202020202022c581223a203235362c0a20202020202022c582223a203235372c0a20202020202022c583223a203235380a202020207d2c0a20202020226d6572676573223a205b5d0a20207d0a7db5746f6b656e697a65725f636f6e6669672e6a736f6ec4c07b0a2020226261636b656e64223a2022746f6b656e697a657273222c0a202022626f735f746f6b656e223a20223c7c696d5f73746172747c3e222c0a202022656f735f746f6b656e223a20223c7c696d5f656e647c3e222c0a2020226d6f64656c5f6d61785f6c656e677468223a20323034382c0a2020227061645f746f6b656e223a20223c7c656e646f66746578747c3e222c0a202022746f6b656e697a65725f636c617373223a2022546f6b656e697a6572734261636b656e64220a7d0a', 1798279970.72129);
INSERT INTO public.workers VALUES ('52b6e94b-3381-4168-a415-15dd70e6d28d', '127.0.0.1:PORT_bulk', 'api', 1798279968.9597893, 6, '{"url":"http://127.0.0.1:PORT_bulk","connection_mode":null,"runtime_type":"unspecified","models":[],"labels":{},"priority":50,"cost":1.0,"bootstrap_port":null,"kv_connector":null,"kv_engine_id":null,"health":{},"worker_type":"regular","pool":"serviced"}', NULL, 2, 'drained', NULL, 'upgrade', 5, false, '{"url":"http://127.0.0.1:PORT_bulk","runtime_type":"generic","version":null,"dp_size":null,"models":[{"id":"bulk","engine_name":"bulk","context_length":4096}],"bindings":{},"device":null,"kernels":null,"handoff":null,"pixels":{}}', NULL, 0, NULL, NULL);
INSERT INTO public.workers VALUES ('e720d372-ba5f-4515-a8d6-a6fad8f59a19', '127.0.0.1:PORT_held', 'api', 1798279969.533055, 10, '{"url":"http://127.0.0.1:PORT_held","connection_mode":null,"runtime_type":"unspecified","models":[],"labels":{},"priority":50,"cost":1.0,"bootstrap_port":null,"kv_connector":null,"kv_engine_id":null,"health":{},"worker_type":"regular","pool":"serviced"}', NULL, 2, 'drained', NULL, 'do not resume', 9, false, '{"url":"http://127.0.0.1:PORT_held","runtime_type":"generic","version":null,"dp_size":null,"models":[{"id":"held","engine_name":"held","context_length":4096}],"bindings":{},"device":null,"kernels":null,"handoff":null,"pixels":{}}', NULL, 0, NULL, NULL);
INSERT INTO public.workers VALUES ('e305fed2-4db7-4941-8f82-ea919d690acc', '127.0.0.1:PORT_rekeyed', 'api', 1798279969.8704028, 14, '{"url":"http://127.0.0.1:PORT_rekeyed","connection_mode":null,"runtime_type":"unspecified","models":[],"labels":{},"priority":50,"cost":1.0,"bootstrap_port":null,"kv_connector":null,"kv_engine_id":null,"health":{},"worker_type":"regular","pool":"default"}', 'gAAAAABrL5MidRnUonK1VqfSYfHAMsW-gwvftEI2WaM9LHqbYu5XdlB68SBc9c9BB3soIr8sFjbdfdW5-me9IgafS8NgNaPxZA==', 2, 'active', 'cannot connect: connection refused', NULL, NULL, false, '{"url":"http://127.0.0.1:PORT_rekeyed","runtime_type":"generic","version":null,"dp_size":null,"models":[{"id":"rekeyed","engine_name":"rekeyed","context_length":4096}],"bindings":{},"device":null,"kernels":null,"handoff":null,"pixels":{}}', NULL, 0, NULL, NULL);
INSERT INTO public.workers VALUES ('cf8d33a1-8d88-4d26-8ee5-904396dfdbbf', '127.0.0.1:PORT_late', 'file', 1798279970.323494, 17, '{"url":"http://127.0.0.1:PORT_late","connection_mode":null,"runtime_type":"unspecified","models":[],"labels":{},"priority":50,"cost":1.0,"bootstrap_port":null,"kv_connector":null,"kv_engine_id":null,"health":{},"worker_type":"regular","pool":"chat"}', NULL, 1, 'pending', 'cannot connect: connection refused', NULL, NULL, false, NULL, NULL, 0, NULL, NULL);
INSERT INTO public.workers VALUES ('3ec4c04f-7ede-4b4e-a1c5-7e1697ed6980', '127.0.0.1:PORT_tokens', 'file', 1798279970.323494, 19, '{"url":"grpc://127.0.0.1:PORT_tokens","connection_mode":null,"runtime_type":"unspecified","models":[],"labels":{},"priority":50,"cost":1.0,"bootstrap_port":null,"kv_connector":null,"kv_engine_id":null,"health":{},"worker_type":"regular","pool":"tokens"}', NULL, 1, 'active', NULL, NULL, NULL, false, '{"url":"grpc://127.0.0.1:PORT_tokens","runtime_type":"tokenspeed","version":"1.2","dp_size":4,"models":[{"id":"tokens","engine_name":"tokens","context_length":512,"tokenizer_path":"/nowhere/weights","eos_tokens":[2],"vocab_size":259,"takes_images":false,"tokenizer_hash":"2226496fa4d9f3b25891072f01b37edb66e52dd7156b45a7e7e0cd3016d5ea14"}],"bindings":{},"device":"cuda:1","kernels":null,"handoff":{"style":"rooms","has_encoders":true},"pixels":{"dtype":"bfloat16","can_share":true}}', NULL, 0, NULL, NULL);
INSERT INTO public.workers VALUES ('1a37f220-2415-4260-8b00-3cd350eb8be1', '127.0.0.1:PORT_keyed', 'file', 1798279970.323494, 18, '{"url":"http://127.0.0.1:PORT_keyed","connection_mode":null,"runtime_type":"unspecified","models":[],"labels":{"zone":"a"},"priority":60,"cost":1.0,"bootstrap_port":null,"kv_connector":null,"kv_engine_id":null,"health":{},"worker_type":"regular","pool":"chat"}', 'gAAAAABrL5MiGbLCa3WZqnIM6urbE-oP9AbZRCrhr85TTeT4HEl6A5pRIzXzBnkve2HiOH1qSqhvxzToT3HiXCL3WyeS13GRuA==', 1, 'active', NULL, NULL, NULL, false, '{"url":"http://127.0.0.1:PORT_keyed","runtime_type":"generic","version":null,"dp_size":null,"models":[{"id":"test-model","engine_name":"test-model","context_length":4096}],"bindings":{},"device":null,"kernels":null,"handoff":null,"pixels":{}}', NULL, 0, 'ENGINE_KEY', NULL);
SELECT pg_catalog.setval('public.events_id_seq', 32, true);
SELECT pg_catalog.setval('public.jobs_number_seq', 14, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT pk_api_keys PRIMARY KEY (id);
ALTER TABLE ONLY public.discovery_problems
    ADD CONSTRAINT pk_discovery_problems PRIMARY KEY (title);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT pk_events PRIMARY KEY (id);
ALTER TABLE ONLY public.job_items
    ADD CONSTRAINT pk_job_items PRIMARY KEY (job_id, kind, "position");
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT pk_jobs PRIMARY KEY (number);
ALTER TABLE ONLY public.leases
    ADD CONSTRAINT pk_leases PRIMARY KEY (name);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT pk_models PRIMARY KEY (id);
ALTER TABLE ONLY public.pod_workers
    ADD CONSTRAINT pk_pod_workers PRIMARY KEY (worker_id);
ALTER TABLE ONLY public.registry
    ADD CONSTRAINT pk_registry PRIMARY KEY (id);
ALTER TABLE ONLY public.routers
    ADD CONSTRAINT pk_routers PRIMARY KEY (id);
ALTER TABLE ONLY public.sessions
    ADD CONSTRAINT pk_sessions PRIMARY KEY (hash);
ALTER TABLE ONLY public.tokenizers
    ADD CONSTRAINT pk_tokenizers PRIMARY KEY (hash);
ALTER TABLE ONLY public.traffic
    ADD CONSTRAINT pk_traffic PRIMARY KEY (worker_id, router_id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT pk_usage PRIMARY KEY (slot);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT pk_workers PRIMARY KEY (id);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT uq_api_keys_hash UNIQUE (hash);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT uq_jobs_id UNIQUE (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT uq_workers_identity UNIQUE (identity);
CREATE INDEX ix_api_keys_revision ON public.api_keys USING btree (revision);
CREATE INDEX ix_events_at ON public.events USING btree (at);
CREATE INDEX ix_events_worker_id ON public.events USING btree (worker_id);
CREATE INDEX ix_jobs_due_at ON public.jobs USING btree (due_at);
CREATE INDEX ix_jobs_finished_at ON public.jobs USING btree (finished_at);
CREATE INDEX ix_jobs_parent_id ON public.jobs USING btree (parent_id, state);
CREATE INDEX ix_jobs_worker_id ON public.jobs USING btree (worker_id);
CREATE INDEX ix_workers_lifecycle ON public.workers USING btree (lifecycle);
CREATE INDEX ix_workers_revision ON public.workers USING btree (revision);
CREATE UNIQUE INDEX one_running_job_per_worker ON public.jobs USING btree (worker_id) WHERE (state = 'running'::text);
ALTER TABLE ONLY public.job_items
    ADD CONSTRAINT fk_job_items_job_id FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.pod_workers
    ADD CONSTRAINT fk_pod_workers_worker_id FOREIGN KEY (worker_id) REFERENCES public.workers(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.traffic
    ADD CONSTRAINT fk_traffic_router_id FOREIGN KEY (router_id) REFERENCES public.routers(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.traffic
    ADD CONSTRAINT fk_traffic_worker_id FOREIGN KEY (worker_id) REFERENCES public.workers(id) ON DELETE CASCADE;
