/*
 * A prediction is a TCP header's acknowledgement number, data offset, flags and window in one word.
 * As in Van Jacobson's header prediction, an in-order segment that repeats it takes a fast path.
 */
#pragma once

#include "packet/packet.h"

enum { PREDICTED_FLAGS_SHIFT = 16, PREDICTED_SIZE_SHIFT = 28, PREDICTED_ACK_SHIFT = 32 };

/* A plain segment has only ACK among these: it neither opens nor closes a connection. */
enum { TCP_CONTROL_FLAGS = TCP_SYN | TCP_FIN | TCP_RST | TCP_ACK };

/* Replaces PSH. Set for every packet, and in flow.predicted only if the count path may match it. */
constexpr uint64_t PREDICTED_COUNT_ONLY = TCP_PSH << PREDICTED_FLAGS_SHIFT;
/* A reserved bit that is set for every packet, so that none matches a flow.predicted of 0. */
constexpr uint64_t PREDICTED_VALID = 1 << (PREDICTED_SIZE_SHIFT - 1);
/* The prediction of a packet without a valid TCP header, which no flow.predicted equals. */
constexpr uint64_t NOT_TCP = PREDICTED_COUNT_ONLY | PREDICTED_VALID;
/* The data offset, which is not 0 in any valid header. */
constexpr uint64_t PREDICTED_SIZE = UINT64_C(0xf) << PREDICTED_SIZE_SHIFT;
constexpr uint64_t PREDICTED_WINDOW = UINT16_MAX;
constexpr uint64_t PREDICTED_CONTROLS =
	TCP_CONTROL_FLAGS << PREDICTED_FLAGS_SHIFT | PREDICTED_VALID;

static ALWAYS_INLINE uint64_t tcp_get_prediction(const uint8_t *tcp)
{
	return tcp ? be64toh(load_raw64(tcp + TCP_ACK_NUMBER)) | NOT_TCP : NOT_TCP;
}

static ALWAYS_INLINE uint32_t prediction_get_ack(uint64_t prediction)
{
	return prediction >> PREDICTED_ACK_SHIFT;
}

static ALWAYS_INLINE uint32_t prediction_get_header_len(uint64_t prediction)
{
	return ((prediction & PREDICTED_SIZE) >> PREDICTED_SIZE_SHIFT) * 4;
}

static ALWAYS_INLINE uint8_t prediction_get_flags(uint64_t prediction)
{
	return (uint8_t)(prediction >> PREDICTED_FLAGS_SHIFT);
}

static ALWAYS_INLINE bool prediction_is_plain(uint64_t prediction)
{
	return (prediction_get_flags(prediction) & TCP_CONTROL_FLAGS) == TCP_ACK;
}

static ALWAYS_INLINE uint16_t prediction_get_window(uint64_t prediction)
{
	return (uint16_t)prediction;
}
