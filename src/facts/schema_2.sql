-- Usage gets a person and a cost.
ALTER TABLE usage RENAME TO usage_1;
CREATE TABLE usage (
    day TEXT NOT NULL,
    client TEXT NOT NULL,
    user TEXT NOT NULL,
    model TEXT NOT NULL,
    run INTEGER NOT NULL,
    requests INTEGER NOT NULL DEFAULT 0,
    limited INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    estimated_requests INTEGER NOT NULL DEFAULT 0,
    estimated_prompt_tokens INTEGER NOT NULL DEFAULT 0,
    estimated_output_tokens INTEGER NOT NULL DEFAULT 0,
    cost_nanos INTEGER NOT NULL DEFAULT 0,
    -- That of its sheet, when the row last changed.
    version INTEGER NOT NULL DEFAULT 1,
    PRIMARY KEY (day, client, user, model, run)
) STRICT, WITHOUT ROWID;

-- Sums of `usage`, so that a report reads few rows. Both have 0 for `run`. The first has no `user`,
-- and the second has its month's first day.
CREATE TABLE usage_days (
    day TEXT NOT NULL,
    client TEXT NOT NULL,
    user TEXT NOT NULL,
    model TEXT NOT NULL,
    run INTEGER NOT NULL,
    requests INTEGER NOT NULL DEFAULT 0,
    limited INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    estimated_requests INTEGER NOT NULL DEFAULT 0,
    estimated_prompt_tokens INTEGER NOT NULL DEFAULT 0,
    estimated_output_tokens INTEGER NOT NULL DEFAULT 0,
    cost_nanos INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (day, client, user, model, run)
) STRICT, WITHOUT ROWID;
CREATE TABLE usage_months (
    day TEXT NOT NULL,
    client TEXT NOT NULL,
    user TEXT NOT NULL,
    model TEXT NOT NULL,
    run INTEGER NOT NULL,
    requests INTEGER NOT NULL DEFAULT 0,
    limited INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    estimated_requests INTEGER NOT NULL DEFAULT 0,
    estimated_prompt_tokens INTEGER NOT NULL DEFAULT 0,
    estimated_output_tokens INTEGER NOT NULL DEFAULT 0,
    cost_nanos INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (day, client, user, model, run)
) STRICT, WITHOUT ROWID;

-- A sum that overflows is a float to SQLite, and larger than the largest integer.
CREATE TRIGGER usage_added AFTER INSERT ON usage BEGIN
    INSERT INTO usage_days VALUES (
        new.day, new.client, '', new.model, 0, new.requests, new.limited, new.prompt_tokens,
        new.cached_tokens, new.output_tokens, new.estimated_requests, new.estimated_prompt_tokens,
        new.estimated_output_tokens, new.cost_nanos
    ) ON CONFLICT DO UPDATE SET
        requests = min(requests + excluded.requests, 9223372036854775807),
        limited = min(limited + excluded.limited, 9223372036854775807),
        prompt_tokens = min(prompt_tokens + excluded.prompt_tokens, 9223372036854775807),
        cached_tokens = min(cached_tokens + excluded.cached_tokens, 9223372036854775807),
        output_tokens = min(output_tokens + excluded.output_tokens, 9223372036854775807),
        estimated_requests = min(estimated_requests + excluded.estimated_requests, 9223372036854775807),
        estimated_prompt_tokens = min(estimated_prompt_tokens + excluded.estimated_prompt_tokens, 9223372036854775807),
        estimated_output_tokens = min(estimated_output_tokens + excluded.estimated_output_tokens, 9223372036854775807),
        cost_nanos = min(cost_nanos + excluded.cost_nanos, 9223372036854775807);
    INSERT INTO usage_months VALUES (
        substr(new.day, 1, 8) || '01', new.client, new.user, new.model, 0, new.requests,
        new.limited, new.prompt_tokens, new.cached_tokens, new.output_tokens,
        new.estimated_requests, new.estimated_prompt_tokens, new.estimated_output_tokens,
        new.cost_nanos
    ) ON CONFLICT DO UPDATE SET
        requests = min(requests + excluded.requests, 9223372036854775807),
        limited = min(limited + excluded.limited, 9223372036854775807),
        prompt_tokens = min(prompt_tokens + excluded.prompt_tokens, 9223372036854775807),
        cached_tokens = min(cached_tokens + excluded.cached_tokens, 9223372036854775807),
        output_tokens = min(output_tokens + excluded.output_tokens, 9223372036854775807),
        estimated_requests = min(estimated_requests + excluded.estimated_requests, 9223372036854775807),
        estimated_prompt_tokens = min(estimated_prompt_tokens + excluded.estimated_prompt_tokens, 9223372036854775807),
        estimated_output_tokens = min(estimated_output_tokens + excluded.estimated_output_tokens, 9223372036854775807),
        cost_nanos = min(cost_nanos + excluded.cost_nanos, 9223372036854775807);
END;
CREATE TRIGGER usage_raised AFTER UPDATE ON usage BEGIN
    UPDATE usage_days SET
        requests = min(requests + (new.requests - old.requests), 9223372036854775807),
        limited = min(limited + (new.limited - old.limited), 9223372036854775807),
        prompt_tokens = min(prompt_tokens + (new.prompt_tokens - old.prompt_tokens), 9223372036854775807),
        cached_tokens = min(cached_tokens + (new.cached_tokens - old.cached_tokens), 9223372036854775807),
        output_tokens = min(output_tokens + (new.output_tokens - old.output_tokens), 9223372036854775807),
        estimated_requests = min(estimated_requests + (new.estimated_requests - old.estimated_requests), 9223372036854775807),
        estimated_prompt_tokens = min(estimated_prompt_tokens + (new.estimated_prompt_tokens - old.estimated_prompt_tokens), 9223372036854775807),
        estimated_output_tokens = min(estimated_output_tokens + (new.estimated_output_tokens - old.estimated_output_tokens), 9223372036854775807),
        cost_nanos = min(cost_nanos + (new.cost_nanos - old.cost_nanos), 9223372036854775807)
    WHERE day = new.day AND client = new.client
        AND user = '' AND model = new.model AND run = 0;
    UPDATE usage_months SET
        requests = min(requests + (new.requests - old.requests), 9223372036854775807),
        limited = min(limited + (new.limited - old.limited), 9223372036854775807),
        prompt_tokens = min(prompt_tokens + (new.prompt_tokens - old.prompt_tokens), 9223372036854775807),
        cached_tokens = min(cached_tokens + (new.cached_tokens - old.cached_tokens), 9223372036854775807),
        output_tokens = min(output_tokens + (new.output_tokens - old.output_tokens), 9223372036854775807),
        estimated_requests = min(estimated_requests + (new.estimated_requests - old.estimated_requests), 9223372036854775807),
        estimated_prompt_tokens = min(estimated_prompt_tokens + (new.estimated_prompt_tokens - old.estimated_prompt_tokens), 9223372036854775807),
        estimated_output_tokens = min(estimated_output_tokens + (new.estimated_output_tokens - old.estimated_output_tokens), 9223372036854775807),
        cost_nanos = min(cost_nanos + (new.cost_nanos - old.cost_nanos), 9223372036854775807)
    WHERE day = substr(new.day, 1, 8) || '01' AND client = new.client
        AND user = new.user AND model = new.model AND run = 0;
END;

INSERT INTO usage SELECT
        day, client, '', model, run, requests, limited, prompt_tokens, cached_tokens, output_tokens,
        estimated_requests, estimated_prompt_tokens, estimated_output_tokens, 0, version
FROM usage_1;
DROP TABLE usage_1;
ALTER TABLE bills ADD COLUMN user TEXT NOT NULL DEFAULT '';
ALTER TABLE running ADD COLUMN user TEXT NOT NULL DEFAULT '';

-- Each process's part of a quota, in the period that begins on `first_day`.
CREATE TABLE stakes (
    first_day TEXT NOT NULL,
    account INTEGER NOT NULL,
    holder INTEGER NOT NULL,
    owed INTEGER NOT NULL,
    claimed INTEGER NOT NULL,
    at_ms INTEGER NOT NULL,
    -- The rest were read from the store.
    is_own INTEGER NOT NULL,
    PRIMARY KEY (first_day, account, holder)
) STRICT, WITHOUT ROWID;

-- The keys and backends of the admin API, in the order of their last changes.
CREATE TABLE entries (name TEXT NOT NULL UNIQUE, at_ms INTEGER NOT NULL, value TEXT) STRICT;
INSERT INTO entries SELECT 'backend ' || id, 1, backend FROM added_backends;
DROP TABLE added_backends;
