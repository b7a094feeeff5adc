-- A journal of version 1. It must never change: later versions have to go on opening it.
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
PRAGMA application_id = 1348559717;
CREATE TABLE attempts (
    ended_ms INTEGER NOT NULL,
    call INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    sdk_retries INTEGER NOT NULL,
    model TEXT NOT NULL,
    pool TEXT NOT NULL,
    tenant TEXT,
    priority TEXT NOT NULL,
    organization_id TEXT,
    workspace_id TEXT,
    request_id TEXT,
    status INTEGER,
    outcome TEXT NOT NULL,
    cause TEXT,
    message TEXT,
    retry_after_us INTEGER,
    refused_on TEXT,
    ramp_allowance INTEGER,
    ramp_step INTEGER,
    ramp_by_clock_minute INTEGER NOT NULL,
    queued_us INTEGER NOT NULL,
    waited_for TEXT,
    held_by_setting INTEGER NOT NULL,
    duration_us INTEGER NOT NULL,
    in_flight INTEGER NOT NULL,
    streamed INTEGER NOT NULL,
    max_tokens INTEGER,
    estimated_input INTEGER NOT NULL,
    estimated_output INTEGER NOT NULL,
    input_tokens INTEGER,
    cache_write_tokens INTEGER,
    cache_read_tokens INTEGER,
    output_tokens INTEGER,
    cache_reads_count INTEGER NOT NULL,
    repeated_tokens INTEGER NOT NULL,
    cache_miss TEXT,
    organization_hash INTEGER NOT NULL,
    workspace_hash INTEGER NOT NULL,
    key_hash INTEGER NOT NULL,
    account_hash INTEGER NOT NULL,
    call_hash INTEGER NOT NULL,
    requests_limit INTEGER, requests_remaining INTEGER, requests_full_in REAL,
    input_limit INTEGER, input_remaining INTEGER, input_full_in REAL,
    output_limit INTEGER, output_remaining INTEGER, output_full_in REAL,
    tokens_limit INTEGER, tokens_remaining INTEGER, tokens_full_in REAL,
    requests_outside REAL, input_outside REAL, output_outside REAL,
    limit_headers TEXT NOT NULL
);
CREATE INDEX attempts_by_time ON attempts (ended_ms);

CREATE TABLE letters (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    ended_ms INTEGER NOT NULL,
    opens_ms INTEGER NOT NULL,
    returns_ms INTEGER,
    sdk_retries INTEGER NOT NULL,
    is_final INTEGER NOT NULL,
    key_hash INTEGER NOT NULL,
    prompt_hash INTEGER NOT NULL,
    body_hash TEXT NOT NULL,
    named_tenant TEXT,
    tenant TEXT,
    model TEXT NOT NULL,
    cause TEXT NOT NULL,
    was_sent INTEGER NOT NULL,
    may_have_run INTEGER NOT NULL,
    continues_thread INTEGER NOT NULL,
    history TEXT NOT NULL,
    body TEXT
);
CREATE INDEX letters_by_request ON letters (prompt_hash, body_hash);
CREATE INDEX letters_by_time ON letters (opens_ms);

CREATE TABLE losses (unwritten INTEGER NOT NULL);
INSERT INTO losses VALUES (0);

INSERT INTO attempts (ended_ms, call, attempt, sdk_retries, model, pool, tenant, priority, organization_id,
    workspace_id, request_id, status, outcome, cause, message, retry_after_us, refused_on, ramp_allowance,
    ramp_step, ramp_by_clock_minute, queued_us, waited_for, held_by_setting, duration_us, in_flight,
    streamed, max_tokens, estimated_input, estimated_output, input_tokens, cache_write_tokens,
    cache_read_tokens, output_tokens, cache_reads_count, repeated_tokens, cache_miss, organization_hash,
    workspace_hash, key_hash, account_hash, call_hash, requests_limit, requests_remaining, requests_full_in,
    input_limit, input_remaining, input_full_in, output_limit, output_remaining, output_full_in,
    tokens_limit, tokens_remaining, tokens_full_in, requests_outside, input_outside, output_outside,
    limit_headers)
VALUES (1, 0, 2, 3, 'claude-sonnet-5', 'sonnet', 'acme', 'background', 'org-1', 'wrkspc_1', 'req_1', 429,
    'failed', 'ramp', 'Slow down.', 15000000, 'input_tokens', 16, 17, 1, 5, 'output_tokens', 0, 6, 7, 1, 4,
    8, 9, 10, 11, 12, 13, 0, 14, 'breakpoint_too_late', -1, 9223372036854775807, 6148914691236517205,
    4611686018427387903, 3689348814741910323, 20, 19, -2.5, 30, 29, -3.75, 40, 39, -5.0, 50, 49, -6.25,
    0.125, 0.25, 0.5,
    '{"requests-limit":"2000000","requests-remaining":"1999000","requests-reset":"2027-01-01T00:00:00Z","input-tokens-limit":"2000000","input-tokens-remaining":"1999000","input-tokens-reset":"2027-01-01T00:00:00Z","output-tokens-limit":"2000000","output-tokens-remaining":"1999000","output-tokens-reset":"2027-01-01T00:00:00Z","tokens-limit":"2000000","tokens-remaining":"1999000","tokens-reset":"2027-01-01T00:00:00Z","retry-after":"7"}');
INSERT INTO letters VALUES (1, 1, 11001, 901, 0, 0, 1, 2, '0000000000000003', NULL, NULL, 'claude-sonnet-5',
    'deadline', 0, 0, 0,
    '[{"ended_ms":1,"attempt":0,"sdk_retries":0,"queued_ms":0,"waited_for":"requests","status":null,"cause":"deadline","request_id":null,"message":null}]',
    '{}');
