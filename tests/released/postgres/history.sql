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
CREATE FUNCTION public.hex(bytes bytea) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$SELECT encode(bytes, 'hex')$$;
CREATE FUNCTION public.in_prefix(address inet, prefix text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$SELECT address && prefix::inet$$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.firings (
    time_ms bigint,
    incident bigint,
    interval_ms integer,
    partial integer,
    event text,
    src inet,
    dst inet,
    group_text text,
    group_json text,
    value double precision,
    values_json text,
    hosts_json text
);
CREATE TABLE public.incident_changes (
    time_ms bigint,
    incident bigint,
    opened_ms bigint,
    closed_ms bigint,
    firings bigint,
    blind integer,
    partial integer,
    event text,
    src inet,
    dst inet,
    group_text text,
    group_json text,
    value double precision,
    values_json text,
    hosts_json text
);
CREATE VIEW public.incidents AS
 SELECT this.time_ms,
    this.incident,
    this.opened_ms,
    this.closed_ms,
    this.firings,
    this.blind,
    this.partial,
    this.event,
    this.src,
    this.dst,
    this.group_text,
    this.group_json,
    this.value,
    this.values_json,
    this.hosts_json
   FROM public.incident_changes this
  WHERE ((this.closed_ms IS NOT NULL) OR (NOT (EXISTS ( SELECT 1
           FROM public.incident_changes
          WHERE ((incident_changes.incident = this.incident) AND (incident_changes.closed_ms IS NOT NULL))))));
CREATE TABLE public.recordings (
    time_ms bigint,
    incident bigint,
    host text,
    state text
);
CREATE TABLE public.size_marks (
    time_ms bigint,
    bytes bigint
);
CREATE TABLE public.trumpet_schema (
    version integer
);
CREATE TABLE public.vectors (
    time_ms bigint,
    incident bigint,
    bytes bigint,
    packets integer,
    src_port integer,
    dst_port integer,
    protocol integer,
    vlan integer,
    vni integer,
    src inet,
    dst inet,
    host text,
    features bytea
);
COPY public.firings (time_ms, incident, interval_ms, partial, event, src, dst, group_text, group_json, value, values_json, hosts_json) FROM stdin;
1799527574350	4	10	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527574350	5	10	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527574250	6	250	0	busy	10.0.0.1	10.0.0.2	udp 10.0.0.1:1000 > 10.0.0.2:2000	{"srcIP":"10.0.0.1","dstIP":"10.0.0.2","srcPort":1000,"dstPort":2000,"protocol":17}	1	{"count()":1}	["web \\"1\\""]
1799527574000	\N	500	0	traffic	10.0.0.0/24	\N	srcIP=10.0.0.0/24	{"srcIP":"10.0.0.0/24"}	1200	{"bytes":1200,"avg(volume) / 7":171.42857142857142}	["web \\"1\\""]
1799527574000	\N	500	0	traffic	2001:db8::/64	\N	srcIP=2001:db8::/64	{"srcIP":"2001:db8::/64"}	1300	{"bytes":1300,"avg(volume) / 7":185.71428571428572}	["web \\"1\\""]
1799527574600	7	10	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527574600	8	10	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527577840	11	10	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527577840	12	10	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
\.
COPY public.incident_changes (time_ms, incident, opened_ms, closed_ms, firings, blind, partial, event, src, dst, group_text, group_json, value, values_json, hosts_json) FROM stdin;
1799527572100	1	1799527573320	\N	0	1	1	big	\N	\N		{}	\N	{}	[]
1799527572000	2	1799527573250	\N	0	1	1	busy	\N	\N		{}	\N	{}	[]
1799527572000	3	1799527573500	\N	0	1	1	traffic	\N	\N		{}	\N	{}	[]
1799527572100	1	1799527573320	1799527574320	0	1	1	big	\N	\N		{}	\N	{}	[]
1799527574350	4	1799527574360	\N	1	0	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527574350	5	1799527574360	\N	1	0	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527574250	6	1799527574500	\N	1	0	0	busy	10.0.0.1	10.0.0.2	udp 10.0.0.1:1000 > 10.0.0.2:2000	{"srcIP":"10.0.0.1","dstIP":"10.0.0.2","srcPort":1000,"dstPort":2000,"protocol":17}	1	{"count()":1}	["web \\"1\\""]
1799527572000	2	1799527573250	1799527574500	0	1	1	busy	\N	\N		{}	\N	{}	[]
1799527574350	4	1799527574360	1799527574380	1	0	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527574350	5	1799527574360	1799527574380	1	0	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527574600	7	1799527574610	\N	1	0	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527574600	8	1799527574610	\N	1	0	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527574600	7	1799527574610	1799527574630	1	0	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527574600	8	1799527574610	1799527574630	1	0	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527574500	9	1799527575500	\N	0	1	1	busy	\N	\N		{}	\N	{}	[]
1799527574710	10	1799527575760	\N	0	1	1	big	\N	\N		{}	\N	{}	[]
1799527574710	10	1799527575760	1799527577620	0	1	1	big	\N	\N		{}	\N	{}	[]
1799527577840	11	1799527577850	\N	1	0	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527577840	12	1799527577850	\N	1	0	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527574500	9	1799527575500	1799527577750	0	1	1	busy	\N	\N		{}	\N	{}	[]
1799527577840	11	1799527577850	1799527577870	1	0	0	big	\N	10.0.0.2	dstIP=10.0.0.2	{"dstIP":"10.0.0.2"}	1200	{"max(volume)":1200}	["web \\"1\\""]
1799527577840	12	1799527577850	1799527577870	1	0	0	big	\N	2001:db8::2	dstIP=2001:db8::2	{"dstIP":"2001:db8::2"}	1300	{"max(volume)":1300}	["web \\"1\\""]
1799527577750	13	1799527578750	\N	0	1	1	busy	\N	\N		{}	\N	{}	[]
1799527577950	14	1799527578950	\N	0	1	1	big	\N	\N		{}	\N	{}	[]
\.
COPY public.recordings (time_ms, incident, host, state) FROM stdin;
1799527574360	4	web "1"	asked
1799527574360	4	learner	asked
1799527574360	5	web "1"	asked
1799527574360	5	learner	asked
1799527574448	4	web "1"	whole
1799527574450	5	web "1"	whole
1799527574451	4	learner	whole
1799527574451	5	learner	whole
1799527574612	7	web "1"	asked
1799527574612	7	learner	asked
1799527574612	8	web "1"	asked
1799527574612	8	learner	asked
1799527574683	7	web "1"	whole
1799527574683	8	web "1"	whole
1799527574683	7	learner	whole
1799527574683	8	learner	whole
1799527577850	11	web "1"	asked
1799527577850	11	learner	asked
1799527577850	12	web "1"	asked
1799527577850	12	learner	asked
1799527577936	11	web "1"	whole
1799527577937	12	web "1"	whole
1799527578022	11	learner	whole
1799527578023	12	learner	whole
\.
COPY public.size_marks (time_ms, bytes) FROM stdin;
\.
COPY public.trumpet_schema (version) FROM stdin;
1
\.
COPY public.vectors (time_ms, incident, bytes, packets, src_port, dst_port, protocol, vlan, vni, src, dst, host, features) FROM stdin;
1799527574350	4	1200	1	1000	2000	17	0	0	10.0.0.1	10.0.0.2	web "1"	\\x0100818080500082808050e807d00f11000001c101f8c5c0c5b699cdfc18e012388001
1799527574350	5	1300	1	1000	2000	17	0	0	2001:db8::1	2001:db8::2	web "1"	\\x01018080808080b7c3802001018080808080b7c3802002e807d00f11000001c10198d3c6c5b699cdfc18a814608001
1799527574600	7	1200	1	1000	2000	17	0	0	10.0.0.1	10.0.0.2	web "1"	\\x0100818080500082808050e807d00f11000001c101f8aadbbcb799cdfc18e012388001
1799527574600	8	1300	1	1000	2000	17	0	0	2001:db8::1	2001:db8::2	web "1"	\\x01018080808080b7c3802001018080808080b7c3802002e807d00f11000001c10198b8e1bcb799cdfc18a814608001
1799527577841	11	1200	1	1000	2000	17	0	0	10.0.0.1	10.0.0.2	web "1"	\\x0100818080500082808050e807d00f11000001c101a094f0c5c399cdfc18e012388001
1799527577841	12	1300	1	1000	2000	17	0	0	2001:db8::1	2001:db8::2	web "1"	\\x01018080808080b7c3802001018080808080b7c3802002e807d00f11000001c101c0a1f6c5c399cdfc18a814608001
\.
CREATE INDEX firings_incident ON public.firings USING btree (incident);
CREATE INDEX firings_time ON public.firings USING btree (time_ms);
CREATE INDEX incident_changes_incident ON public.incident_changes USING btree (incident);
CREATE INDEX incident_changes_time ON public.incident_changes USING btree (time_ms);
CREATE INDEX recordings_incident ON public.recordings USING btree (incident);
CREATE INDEX recordings_time ON public.recordings USING btree (time_ms);
CREATE INDEX vectors_incident ON public.vectors USING btree (incident);
CREATE INDEX vectors_time ON public.vectors USING btree (time_ms);
