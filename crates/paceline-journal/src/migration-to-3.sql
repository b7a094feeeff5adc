-- From version 2. The sums are then filled from the attempts that are there.
ALTER TABLE attempts ADD COLUMN first_token_us INTEGER;

-- `key` and `figures` are JSON objects, whose members sums/day.rs and sums/minute.rs describe.
CREATE TABLE days (
    start_ms INTEGER NOT NULL,
    key TEXT NOT NULL,
    figures TEXT NOT NULL,
    PRIMARY KEY (start_ms, key)
) WITHOUT ROWID;
CREATE TABLE minutes (
    start_ms INTEGER NOT NULL,
    key TEXT NOT NULL,
    figures TEXT NOT NULL,
    PRIMARY KEY (start_ms, key)
) WITHOUT ROWID;

-- Attempts that ended up to this time may have been removed, and then only their sums are left.
CREATE TABLE removals (until_ms INTEGER NOT NULL);
INSERT INTO removals VALUES (0);
