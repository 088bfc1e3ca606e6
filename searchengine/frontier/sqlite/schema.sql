-- queue: 0 waiting, 1 running, 2 done, 3 error.
-- A URL is stored as its scheme (secure is 1 for https), its host's id, and the text after the host
-- (tail). parent is the key of the page that linked to it, and tries is its retry count.
CREATE TABLE IF NOT EXISTS urls (
    id INTEGER PRIMARY KEY, key INTEGER NOT NULL UNIQUE, host INTEGER, secure INTEGER, tail TEXT,
    depth INTEGER, rank REAL, parent INTEGER, extra TEXT, tries INTEGER DEFAULT 0,
    queue INTEGER DEFAULT 0, reason TEXT DEFAULT ''
);
CREATE INDEX IF NOT EXISTS waiting_urls ON urls (host, rank) WHERE queue = 0;
CREATE INDEX IF NOT EXISTS running_urls ON urls (host) WHERE queue = 1;
CREATE INDEX IF NOT EXISTS failed_urls ON urls (id) WHERE queue = 3;

-- lease: 0 free, 1 leased, 2 not released by a worker that died. head: the lowest waiting rank.
-- ready means that the host has waiting URLs and is not leased. It is a separate column so that
-- most changes of waiting do not update the due_hosts index.
CREATE TABLE IF NOT EXISTS hosts (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, due REAL, lease INTEGER DEFAULT 0,
    waiting INTEGER DEFAULT 0, errors INTEGER DEFAULT 0, ready INTEGER DEFAULT 0, head REAL,
    state TEXT DEFAULT ''
);
CREATE INDEX IF NOT EXISTS due_hosts ON hosts (due) WHERE ready;
CREATE INDEX IF NOT EXISTS held_hosts ON hosts (id) WHERE lease = 1;
CREATE TABLE IF NOT EXISTS robots (host INTEGER PRIMARY KEY, rules TEXT);

-- tallies holds the keyed counters, notes the job metadata, and queues the size of each queue.
CREATE TABLE IF NOT EXISTS tallies (name TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS queues (queue INTEGER PRIMARY KEY, n INTEGER);
INSERT OR IGNORE INTO queues VALUES (0, 0), (1, 0), (2, 0), (3, 0);

CREATE TRIGGER IF NOT EXISTS url_moved AFTER UPDATE OF queue ON urls
WHEN old.queue != new.queue BEGIN
    UPDATE queues SET n = n - 1 WHERE queue = old.queue;
    UPDATE queues SET n = n + 1 WHERE queue = new.queue;
    UPDATE hosts SET waiting = waiting + (new.queue = 0) - (old.queue = 0) WHERE id = new.host;
END;

CREATE TRIGGER IF NOT EXISTS url_ranked AFTER UPDATE OF queue, rank ON urls
WHEN new.queue = 0 BEGIN
    UPDATE hosts SET head = new.rank WHERE id = new.host AND (head IS NULL OR head > new.rank);
END;

CREATE TRIGGER IF NOT EXISTS url_failed AFTER UPDATE OF queue ON urls
WHEN (old.queue = 3) != (new.queue = 3) BEGIN
    UPDATE hosts SET errors = errors + iif(new.queue = 3, 1, -1) WHERE id = new.host;
    INSERT INTO counters
    SELECT 'error/' || substr(reason, 1, instr(reason || ':', ':') - 1), iif(new.queue = 3, 1, -1)
    FROM (SELECT iif(new.queue = 3, new.reason, old.reason) AS reason) WHERE true
    ON CONFLICT DO UPDATE SET n = n + excluded.n;
END;

CREATE TRIGGER IF NOT EXISTS host_changed AFTER UPDATE OF waiting, lease ON hosts
WHEN new.ready != (new.waiting > 0 AND new.lease != 1) BEGIN
    UPDATE hosts SET ready = NOT ready WHERE id = new.id;
END
