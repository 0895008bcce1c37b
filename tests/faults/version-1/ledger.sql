BEGIN TRANSACTION;
CREATE TABLE events (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        at REAL NOT NULL,
        kind TEXT NOT NULL,
        sandbox TEXT NOT NULL,
        name TEXT NOT NULL,
        outcome TEXT NOT NULL,
        duration REAL,
        reason TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,1.79818793621099877358e+09,'policy','','reload','done',NULL,'revision 1');
INSERT INTO "events" VALUES(2,1.79818793622301983828e+09,'action','spare:main:1','create','done',5.94140599969250615686e-03,'pool is 1');
INSERT INTO "events" VALUES(3,1.79818793622567629818e+09,'action','chat:main:ann:1','claim','done',NULL,'took spare:main:1');
INSERT INTO "events" VALUES(4,1.79818793628436422345e+09,'action','spare:main:2','create','done',3.30880599994998192414e-03,'pool is 1');
INSERT INTO "events" VALUES(5,1.79818793628744316099e+09,'action','agent:main:stopped','claim','done',NULL,'took spare:main:2');
INSERT INTO "events" VALUES(6,1.79818793633760285379e+09,'action','spare:main:3','create','done',3.02938299955712864175e-03,'pool is 1');
INSERT INTO "events" VALUES(7,1.79818793634023284915e+09,'action','agent:main:pruned','claim','done',NULL,'took spare:main:3');
INSERT INTO "events" VALUES(8,1.79818793637632775303e+09,'action','agent:main:stopped','stop','done',1.18296300024667289108e-03,'stopped by hand, until its next use or `sandctl start`');
INSERT INTO "events" VALUES(9,1.79818793638152074816e+09,'action','agent:main:pruned','prune','done',1.81096699998306576162e-03,'removed by hand, until its next use or `sandctl start`; workspace kept');
INSERT INTO "events" VALUES(10,1.79818793639125609393e+09,'action','spare:main:4','create','done',2.68262099962157662957e-03,'pool is 1');
CREATE TABLE retirements (
        container_id TEXT PRIMARY KEY,
        deadline REAL,
        revoked INTEGER NOT NULL,
        reason TEXT NOT NULL,
        noted_at REAL NOT NULL
    );
CREATE TABLE sandboxes (
        key TEXT PRIMARY KEY,
        claimed INTEGER NOT NULL DEFAULT 0,
        first_served REAL,
        last_used REAL,
        hold TEXT,
        orphaned_at REAL,
        settings TEXT,
        failure TEXT,
        container TEXT
    );
INSERT INTO "sandboxes" VALUES('chat:main:ann:1',1,1.79818793622567629818e+09,1.79818793622567629818e+09,NULL,NULL,'{"idleTimeout": 1800.0, "alwaysOn": false, "prune.idleHours": 24, "prune.maxAgeDays": 7, "prune.workspaceDays": 0, "egress.allow": [], "docker.initCommand": null, "tools.allow": ["apply_patch", "edit", "exec", "image", "process", "read", "session_status", "sessions_history", "sessions_list", "sessions_send", "sessions_spawn", "write"], "tools.deny": ["browser", "canvas", "cron", "discord", "gateway", "googlechat", "imessage", "nodes", "signal", "slack", "telegram", "whatsapp"]}',NULL,'95433f13ad6e1c9c90fe668b39065c41e898c9806873188053d1890539f005b6');
INSERT INTO "sandboxes" VALUES('agent:main:stopped',1,1.79818793628744316099e+09,1.79818793637388014798e+09,'stopped',NULL,'{"idleTimeout": 1800.0, "alwaysOn": false, "prune.idleHours": 24, "prune.maxAgeDays": 7, "prune.workspaceDays": 0, "egress.allow": [], "docker.initCommand": null, "tools.allow": ["apply_patch", "edit", "exec", "image", "process", "read", "session_status", "sessions_history", "sessions_list", "sessions_send", "sessions_spawn", "write"], "tools.deny": ["browser", "canvas", "cron", "discord", "gateway", "googlechat", "imessage", "nodes", "signal", "slack", "telegram", "whatsapp"]}',NULL,'0b3cd2253325476738c78b516aa9c934cfb75ec369a40f36ee99749f97ac3e0e');
INSERT INTO "sandboxes" VALUES('spare:main:4',0,1.79818793639116024972e+09,NULL,NULL,NULL,'{"idleTimeout": 1800.0, "alwaysOn": false, "prune.idleHours": 24, "prune.maxAgeDays": 7, "prune.workspaceDays": 0, "egress.allow": [], "docker.initCommand": null, "tools.allow": ["apply_patch", "edit", "exec", "image", "process", "read", "session_status", "sessions_history", "sessions_list", "sessions_send", "sessions_spawn", "write"], "tools.deny": ["browser", "canvas", "cron", "discord", "gateway", "googlechat", "imessage", "nodes", "signal", "slack", "telegram", "whatsapp"]}',NULL,'f6f3a355788a96511676cbae731cd5ac5b435bebab58afa370b130f391440215');
CREATE INDEX events_by_kind ON events (kind, number);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',10);
COMMIT;
PRAGMA user_version = 1;
