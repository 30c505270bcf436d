#include "language/keywords.h"

static const struct reserved_word WORDS[] = {
	{"event", WORD_KEYWORD, KEYWORD_EVENT},
	{"template", WORD_KEYWORD, KEYWORD_TEMPLATE},
	{"let", WORD_KEYWORD, KEYWORD_LET},
	{"and", WORD_KEYWORD, KEYWORD_AND},
	{"or", WORD_KEYWORD, KEYWORD_OR},
	{"not", WORD_KEYWORD, KEYWORD_NOT},
	{"in", WORD_KEYWORD, KEYWORD_IN},
	{"as", WORD_KEYWORD, KEYWORD_AS},
	{"by", WORD_KEYWORD, KEYWORD_BY},
	{"true", WORD_KEYWORD, KEYWORD_TRUE},
	{"false", WORD_KEYWORD, KEYWORD_FALSE},
	{"source", WORD_KEYWORD, KEYWORD_SOURCE},
	{"destination", WORD_KEYWORD, KEYWORD_DESTINATION},
	{"install", WORD_KEYWORD, KEYWORD_INSTALL},
	{"lasting", WORD_KEYWORD, KEYWORD_LASTING},
	{"notify", WORD_KEYWORD, KEYWORD_NOTIFY},
	{"record", WORD_KEYWORD, KEYWORD_RECORD},

	{"where", WORD_CLAUSE, CLAUSE_WHERE},
	{"when", WORD_CLAUSE, CLAUSE_WHEN},
	{"show", WORD_CLAUSE, CLAUSE_SHOW},
	{"per", WORD_CLAUSE, CLAUSE_PER},
	{"every", WORD_CLAUSE, CLAUSE_EVERY},
	{"keep", WORD_CLAUSE, CLAUSE_KEEP},
	{"top", WORD_CLAUSE, CLAUSE_TOP},
	{"at", WORD_CLAUSE, CLAUSE_AT},
	{"for", WORD_CLAUSE, CLAUSE_FOR},
	{"hold", WORD_CLAUSE, CLAUSE_HOLD},
	{"then", WORD_CLAUSE, CLAUSE_THEN},

	{"srcIP", WORD_FIELD, FIELD_SRC_IP},
	{"dstIP", WORD_FIELD, FIELD_DST_IP},
	{"srcPort", WORD_FIELD, FIELD_SRC_PORT},
	{"dstPort", WORD_FIELD, FIELD_DST_PORT},
	{"protocol", WORD_FIELD, FIELD_PROTOCOL},
	{"vlan", WORD_FIELD, FIELD_VLAN},
	{"vni", WORD_FIELD, FIELD_VNI},
	{"host", WORD_FIELD, FIELD_HOST},
	{"clientIP", WORD_FIELD, FIELD_CLIENT_IP},
	{"serverIP", WORD_FIELD, FIELD_SERVER_IP},
	{"serverPort", WORD_FIELD, FIELD_SERVER_PORT},
	{"outerSrcIP", WORD_FIELD, FIELD_OUTER_SRC_IP},
	{"outerDstIP", WORD_FIELD, FIELD_OUTER_DST_IP},
	{"srcMAC", WORD_FIELD, FIELD_SRC_MAC},
	{"dstMAC", WORD_FIELD, FIELD_DST_MAC},
	{"interface", WORD_FIELD, FIELD_INTERFACE},
	{"direction", WORD_FIELD, FIELD_DIRECTION},
	{"icmpType", WORD_FIELD, FIELD_ICMP_TYPE},
	{"icmpCode", WORD_FIELD, FIELD_ICMP_CODE},
	{"dnsRcode", WORD_FIELD, FIELD_DNS_RCODE},
	{"ip", WORD_FIELD, EITHER_IP},
	{"port", WORD_FIELD, EITHER_PORT},

	{"volume", WORD_VARIABLE, VAR_VOLUME},
	{"payload", WORD_VARIABLE, VAR_PAYLOAD},
	{"ttl", WORD_VARIABLE, VAR_TTL},
	{"dscp", WORD_VARIABLE, VAR_DSCP},
	{"ecn", WORD_VARIABLE, VAR_ECN},
	{"syn", WORD_VARIABLE, VAR_SYN},
	{"synack", WORD_VARIABLE, VAR_SYNACK},
	{"fin", WORD_VARIABLE, VAR_FIN},
	{"rst", WORD_VARIABLE, VAR_RST},
	{"is_lost", WORD_VARIABLE, VAR_IS_LOST},
	{"is_reordered", WORD_VARIABLE, VAR_IS_REORDERED},
	{"is_burst", WORD_VARIABLE, VAR_IS_BURST},
	{"is_refused", WORD_VARIABLE, VAR_IS_REFUSED},
	{"is_unanswered", WORD_VARIABLE, VAR_IS_UNANSWERED},
	{"is_dns_query", WORD_VARIABLE, VAR_IS_DNS_QUERY},
	{"is_fragment", WORD_VARIABLE, VAR_IS_FRAGMENT},
	{"is_too_big", WORD_VARIABLE, VAR_IS_TOO_BIG},
	{"is_cnp", WORD_VARIABLE, VAR_IS_CNP},
	{"handshake_time", WORD_VARIABLE, VAR_HANDSHAKE_TIME},
	{"dns_latency", WORD_VARIABLE, VAR_DNS_LATENCY},
	{"rtt", WORD_VARIABLE, VAR_RTT},
	{"rwnd", WORD_VARIABLE, VAR_RWND},
	{"iat", WORD_VARIABLE, VAR_IAT},
	{"gap", WORD_VARIABLE, VAR_GAP},
	{"seq", WORD_VARIABLE, VAR_SEQ},
	{"ack", WORD_VARIABLE, VAR_ACK},
	{"dup", WORD_VARIABLE, VAR_DUP},

	{"count", WORD_FUNCTION, FN_COUNT},
	{"sum", WORD_FUNCTION, FN_SUM},
	{"min", WORD_FUNCTION, FN_MIN},
	{"max", WORD_FUNCTION, FN_MAX},
	{"avg", WORD_FUNCTION, FN_AVG},
	{"stddev", WORD_FUNCTION, FN_STDDEV},
	{"rate", WORD_FUNCTION, FN_RATE},
	{"entropy", WORD_FUNCTION, FN_ENTROPY},

	{"abs", WORD_OPERATOR, EXPR_ABS},
	{"distinct", WORD_OPERATOR, EXPR_DISTINCT},
	{"overall", WORD_OPERATOR, EXPR_OVERALL},
	{"prev", WORD_OPERATOR, EXPR_PREV},
	{"ewma", WORD_OPERATOR, EXPR_EWMA},
};

/* Names from other tools. They are suggested in errors, and never accepted. */
static const struct {
	const char *alias, *spelling;
	enum word_kind kind;
} ALIASES[] = {
	{"src", "srcIP", WORD_FIELD},	       {"dst", "dstIP", WORD_FIELD},
	{"saddr", "srcIP", WORD_FIELD},	       {"daddr", "dstIP", WORD_FIELD},
	{"sport", "srcPort", WORD_FIELD},      {"dport", "dstPort", WORD_FIELD},
	{"proto", "protocol", WORD_FIELD},     {"net", "ip", WORD_FIELD},
	{"flow", "5tuple", WORD_FIELD},	       {"bytes", "volume", WORD_VARIABLE},
	{"length", "volume", WORD_VARIABLE},   {"len", "volume", WORD_VARIABLE},
	{"size", "volume", WORD_VARIABLE},     {"lost", "is_lost", WORD_VARIABLE},
	{"loss", "is_lost", WORD_VARIABLE},    {"burst", "is_burst", WORD_VARIABLE},
	{"latency", "rtt", WORD_VARIABLE},     {"window", "rwnd", WORD_VARIABLE},
	{"packets", "count()", WORD_FUNCTION}, {"mean", "avg", WORD_FUNCTION},
	{"average", "avg", WORD_FUNCTION},     {"median", "p50", WORD_FUNCTION},
	{"total", "sum", WORD_FUNCTION},       {"unique", "distinct", WORD_OPERATOR},
	{"filter", "where", WORD_CLAUSE},      {"if", "when", WORD_CLAUSE},
	{"having", "when", WORD_CLAUSE},       {"select", "show", WORD_CLAUSE},
	{"group", "per", WORD_CLAUSE},	       {"by", "per", WORD_CLAUSE},
	{"interval", "every", WORD_CLAUSE},    {"limit", "top", WORD_CLAUSE},
};

enum { SLOT_COUNT = 256, MAX_SUGGESTION_LENGTH = 40 };

static const struct reserved_word *slots[SLOT_COUNT];

static uint8_t hash_word(struct span span)
{
	return (uint8_t)(to_lower_ascii(span.start[0]) * 31 +
			 to_lower_ascii(span.start[span.size - 1]) * 7 + span.size * 67);
}

__attribute__((constructor(102))) static void index_words(void)
{
	for (const struct reserved_word *word = WORDS; word < WORDS + ARRAY_SIZE(WORDS); word++) {
		uint8_t slot = hash_word((struct span){word->spelling, strlen(word->spelling)});
		while (slots[slot])
			slot++;
		slots[slot] = word;
	}
}

bool span_equals_nocase(struct span span, const char *text)
{
	for (size_t i = 0; i < span.size; i++)
		if (!text[i] || to_lower_ascii(span.start[i]) != to_lower_ascii(text[i]))
			return false;
	return !text[span.size];
}

const struct reserved_word *word_find(struct span span)
{
	if (!span.size)
		return NULL;
	uint8_t slot = hash_word(span);
	while (slots[slot] && !span_equals_nocase(span, slots[slot]->spelling))
		slot++;
	return slots[slot];
}

bool word_is_reserved(struct span span)
{
	const struct reserved_word *word = word_find(span);

	if (word && word->kind == WORD_FIELD)
		return word->code <= FIELD_HOST || word->code >= EITHER_IP;
	return word && (word->kind != WORD_VARIABLE || word->code < VAR_IS_REFUSED ||
			word->code > VAR_DNS_LATENCY);
}

const char *word_get_spelling(enum word_kind kind, int code)
{
	for (size_t i = 0; i < ARRAY_SIZE(WORDS); i++)
		if (WORDS[i].kind == kind && WORDS[i].code == code)
			return WORDS[i].spelling;
	return "?";
}

/* Counts insertions, deletions, substitutions and transpositions of adjacent letters. */
static unsigned edit_distance(struct span a, struct span b)
{
	uint8_t cost[MAX_SUGGESTION_LENGTH + 1][MAX_SUGGESTION_LENGTH + 1];

	for (size_t i = 0; i <= a.size; i++) {
		for (size_t j = 0; j <= b.size; j++) {
			if (!i || !j) {
				cost[i][j] = (uint8_t)(i + j);
				continue;
			}
			const char x = to_lower_ascii(a.start[i - 1]),
				   y = to_lower_ascii(b.start[j - 1]);
			uint64_t min_cost = min_u64(cost[i - 1][j], cost[i][j - 1]) + 1;
			min_cost = min_u64(min_cost, cost[i - 1][j - 1] + (x != y));
			if (i > 1 && j > 1 && x == to_lower_ascii(b.start[j - 2]) &&
			    y == to_lower_ascii(a.start[i - 2]))
				min_cost = min_u64(min_cost, cost[i - 2][j - 2] + 1);
			cost[i][j] = (uint8_t)min_cost;
		}
	}
	return cost[a.size][b.size];
}

void suggestion_add(struct suggestion *suggestion, const char *candidate)
{
	const struct span span = {candidate, strlen(candidate)};

	if (span.size > MAX_SUGGESTION_LENGTH || suggestion->input.size > MAX_SUGGESTION_LENGTH)
		return;
	const unsigned distance = edit_distance(suggestion->input, span);
	if (distance * 3 <= max_u64(span.size, suggestion->input.size) &&
	    (!suggestion->best || distance < suggestion->distance)) {
		suggestion->best = candidate;
		suggestion->distance = distance;
	}
}

void suggestion_add_words(struct suggestion *suggestion, unsigned kinds)
{
	for (size_t i = 0; i < ARRAY_SIZE(ALIASES); i++) {
		if (kinds >> ALIASES[i].kind & 1 &&
		    span_equals_nocase(suggestion->input, ALIASES[i].alias)) {
			suggestion->best = ALIASES[i].spelling;
			suggestion->distance = 0;
		}
	}
	for (size_t i = 0; i < ARRAY_SIZE(WORDS); i++)
		if (kinds >> WORDS[i].kind & 1)
			suggestion_add(suggestion, WORDS[i].spelling);
}
