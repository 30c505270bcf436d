PRAGMA journal_mode = delete;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE events (name TEXT PRIMARY KEY, source INTEGER NOT NULL REFERENCES sources, slot INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "events" VALUES('big',1,0);
INSERT INTO "events" VALUES('busy',2,5);
INSERT INTO "events" VALUES('replaced',2,3);
INSERT INTO "events" VALUES('senders',1,1);
INSERT INTO "events" VALUES('traffic',1,2);
CREATE TABLE settings (shed_bytes INTEGER NOT NULL);
INSERT INTO "settings" VALUES(70);
CREATE TABLE sources (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
INSERT INTO "sources" VALUES(1,'
let servers = {10.0.0.2, 2001:db8::/32}
event big where dstIP in servers when max(volume) > 1000 per dstIP hold 20ms
  then record, install senders lasting 250ms
template senders where dstIP = $dstIP show count() per srcIP every 250ms
event traffic show sum(volume) as bytes, avg(volume) / 7 per srcIP/24 every 500ms
event replaced when count() > 1e6 every 1h
event removed when count() > 1e6 every 1h
');
INSERT INTO "sources" VALUES(2,'
event busy where dstIP = 10.0.0.2 when count() > 0 per 5tuple every 250ms hold 1h
event replaced when count() > 5 * prev(count()) + 1000 per dstIP every 1h keep 2h
');
COMMIT;
