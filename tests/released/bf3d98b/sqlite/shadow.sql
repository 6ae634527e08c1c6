BEGIN TRANSACTION;
CREATE TABLE pairs (seq INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, expires_at REAL NOT NULL, team TEXT NOT NULL, body BLOB NOT NULL);
INSERT INTO "pairs" VALUES(1,1.73694240010468530658e+09,1.73754720010468530653e+09,'routed',CAST('{"id":"req_19469d5b268d4a46e2dd4273510","at":1736942400.1046853,"team":"routed","rule":"routed","api":"chat","request":{"model":"big","messages":[{"role":"user","content":"Where is my parcel today please?"}]},"served":"small","small":{"model":"small","answer":"Hello there","total_ms":0.6},"large":{"model":"big","answer":"Hello there","total_ms":1.4},"headers":{}}' AS BLOB));
CREATE INDEX pairs_by_expiry ON pairs (expires_at);
CREATE INDEX sizes_by_team ON pairs (team, length(body));
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('pairs',1);
COMMIT;
PRAGMA user_version = 1;
