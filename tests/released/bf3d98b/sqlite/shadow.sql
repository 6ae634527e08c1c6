BEGIN TRANSACTION;
CREATE TABLE pairs (seq INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, expires_at REAL NOT NULL, team TEXT NOT NULL, body BLOB NOT NULL);
INSERT INTO "pairs" VALUES(1,1.73694240013070392604e+09,1.73754720013070392608e+09,'routed',CAST('{"id":"req_19469d5b2827059940375db8a6b","at":1736942400.130704,"team":"routed","rule":"routed","api":"chat","request":{"model":"big","messages":[{"role":"user","content":"Where is my parcel today please?"}]},"served":"small","small":{"model":"small","answer":"Hello there","total_ms":0.7},"large":{"model":"big","answer":"Hello there","total_ms":1.3},"headers":{}}' AS BLOB));
CREATE INDEX pairs_by_expiry ON pairs (expires_at);
CREATE INDEX sizes_by_team ON pairs (team, length(body));
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('pairs',1);
COMMIT;
PRAGMA user_version = 1;
