#include "server/message.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_MESSAGE_BYTES = 1 << 30 };

struct message_header {
	uint32_t kind, size;
};

static bool receive_all(int fd, char *bytes, size_t size)
{
	for (ssize_t received;
	     size && (received = TEMP_FAILURE_RETRY(recv(fd, bytes, size, 0))) > 0;
	     size -= received)
		bytes += received;
	return !size;
}

void message_encode(struct buffer *out, enum message_kind kind, const char *bytes, size_t size)
{
	const struct message_header header = {kind, size};

	buffer_append(out, &header, sizeof(header));
	buffer_append(out, bytes, size);
}

bool message_send(int fd, enum message_kind kind, const char *bytes, size_t size)
{
	SCOPED_BUFFER message = {0};

	message_encode(&message, kind, bytes, size);

	return size <= MAX_MESSAGE_BYTES && !message.failed && !buffer_write(&message, fd);
}

bool message_receive(int fd, enum message_kind *kind, struct buffer *body)
{
	struct message_header header;

	buffer_clear(body);
	if (!receive_all(fd, (char *)&header, sizeof(header)) || header.kind >= MESSAGE_KINDS ||
	    header.size > MAX_MESSAGE_BYTES)
		return false;
	char *tail = buffer_reserve(body, header.size);
	if (!tail || !receive_all(fd, tail, header.size))
		return false;
	body->bytes.count = header.size;
	*kind = header.kind;
	return true;
}

bool message_send_request(int fd, const struct message_request *request)
{
	bool ok = message_send_string(fd, MESSAGE_ARGUMENT, request->command) &&
		  message_send_string(fd, MESSAGE_ARGUMENT, request->json ? "json" : "table");

	for (size_t i = 0; ok && i < request->count; i++)
		ok = message_send_string(fd, MESSAGE_ARGUMENT, request->arguments[i]);
	FOR_EACH_REQUEST_OPTION (option, request)
		ok = ok && message_send_string(fd, MESSAGE_OPTION, option);
	return ok && message_send_string(fd, MESSAGE_END, "");
}
