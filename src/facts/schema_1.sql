-- Hashes and ids are 64 bits, stored as signed numbers.

CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT, WITHOUT ROWID;
INSERT INTO notes VALUES ('id', '"' || hex(randomblob(8)) || '"');

-- A client's usage is the sum over `run`. Each process counts under a run of its own.
CREATE TABLE usage (
    day TEXT NOT NULL,
    client TEXT NOT NULL,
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
    -- That of its sheet, when the row last changed.
    version INTEGER NOT NULL DEFAULT 1,
    PRIMARY KEY (day, client, model, run)
) STRICT, WITHOUT ROWID;

-- A sheet is one run's rows of one day. Its version rises with each change.
CREATE TABLE sheets (
    day TEXT NOT NULL,
    run INTEGER NOT NULL,
    version INTEGER NOT NULL,
    PRIMARY KEY (day, run)
) STRICT, WITHOUT ROWID;

-- How much of each row of dio 0.6.0's usage file is in `usage` already.
CREATE TABLE imported_usage (
    run INTEGER NOT NULL,
    day TEXT NOT NULL,
    client TEXT NOT NULL,
    model TEXT NOT NULL,
    counts TEXT NOT NULL,
    PRIMARY KEY (run, day, client, model)
) STRICT, WITHOUT ROWID;

-- In the order in which they came here.
CREATE TABLE owners (
    key INTEGER NOT NULL,
    holder INTEGER NOT NULL,
    owner INTEGER NOT NULL,
    is_response INTEGER NOT NULL,
    is_fresh INTEGER NOT NULL,
    made_ms INTEGER NOT NULL,
    UNIQUE (key, holder)
) STRICT;
CREATE INDEX owners_by_client ON owners (owner, is_response, made_ms);

CREATE TABLE owner_counts (
    owner INTEGER NOT NULL,
    is_response INTEGER NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (owner, is_response)
) STRICT, WITHOUT ROWID;
CREATE TRIGGER owner_added AFTER INSERT ON owners BEGIN
    INSERT INTO owner_counts VALUES (new.owner, new.is_response, 1)
    ON CONFLICT DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER owner_removed AFTER DELETE ON owners BEGIN
    UPDATE owner_counts SET count = count - 1
    WHERE owner = old.owner AND is_response = old.is_response;
END;
CREATE TRIGGER owner_replaced AFTER UPDATE ON owners BEGIN
    UPDATE owner_counts SET count = count - 1
    WHERE owner = old.owner AND is_response = old.is_response;
    INSERT INTO owner_counts VALUES (new.owner, new.is_response, 1)
    ON CONFLICT DO UPDATE SET count = count + 1;
END;

-- Estimates of output that has not been fetched yet. They are not in `usage`.
CREATE TABLE bills (
    day TEXT NOT NULL,
    client TEXT NOT NULL,
    model TEXT NOT NULL,
    counts TEXT NOT NULL,
    key INTEGER NOT NULL,
    holder INTEGER NOT NULL,
    opened_s INTEGER NOT NULL,
    UNIQUE (key, holder)
) STRICT;
CREATE INDEX bills_by_day ON bills (day);

-- What each process's replies under way have taken so far. It is not in `usage`.
CREATE TABLE running (
    day TEXT NOT NULL,
    client TEXT NOT NULL,
    model TEXT NOT NULL,
    counts TEXT NOT NULL,
    run INTEGER NOT NULL,
    noted_s INTEGER NOT NULL
) STRICT;

CREATE TABLE drain_marks (
    address TEXT NOT NULL,
    id TEXT NOT NULL,
    drained INTEGER NOT NULL,
    PRIMARY KEY (address, id)
) STRICT;

-- `backend` is the body of `POST /debug/backends`.
CREATE TABLE added_backends (id TEXT PRIMARY KEY, backend TEXT NOT NULL) STRICT;

CREATE TABLE events (
    at_ms INTEGER NOT NULL,
    kind TEXT NOT NULL,
    level TEXT NOT NULL,
    backend TEXT,
    text TEXT NOT NULL,
    UNIQUE (at_ms, text)
) STRICT;
