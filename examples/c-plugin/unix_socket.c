/* A transport plugin over Unix sequenced-packet sockets, for ranks on one host.
 *
 *     cc -shared -fPIC -O2 -I FOLDER_OF_THE_HEADER unix_socket.c -o c-unix.so
 *     CCL_PLUGINS=./c-unix.so ccl bench --transport c-unix
 *
 * Each end of a link connects one socket to send on, and accepts one to receive from.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <ccl_transport.h>

enum { MAX_MESSAGE = 64 << 10, MAX_PENDING = 64 };

struct packet {
    ccl_transport_signature signature;
    char payload[MAX_MESSAGE];
};

struct link {
    struct link *next;
    uint32_t peer;
    uint8_t channel;
    int outbound, inbound;     /* -1 without a socket. */
    size_t unsent, unreleased; /* The length of each packet, or 0 if it is free. */
    struct packet outgoing, incoming;
};

struct address {
    uint8_t host[16];
    socklen_t len;
    struct sockaddr_un name;
};

struct transport {
    const ccl_transport_setup *setup;
    struct address address;
    int listener, epoll;
    int pending[MAX_PENDING]; /* Accepted sockets whose ticket has yet to come, or -1. */
    size_t accepted;
    struct link *links;
};

static ccl_transport_status refused(ccl_transport_error *error) {
    snprintf(error->problem, sizeof error->problem, "cannot make a socket: %s", strerror(errno));
    strcpy(error->remedy, "check `ulimit -n`");
    return CCL_TRANSPORT_SYSTEM_ERROR;
}

static ccl_transport_status lost(const struct link *link, ccl_transport_error *error) {
    error->peer = link->peer;
    snprintf(error->problem, sizeof error->problem, "rank %u is gone", link->peer);
    strcpy(error->remedy, "see its output");
    return CCL_TRANSPORT_PEER_LOST;
}

/* Edge-triggered, so a socket that is merely writable does not keep waking the rank. */
static int watched(struct transport *self, int socket) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    if (socket < 0 || epoll_ctl(self->epoll, EPOLL_CTL_ADD, socket, &event) == 0) return socket;
    close(socket);
    return -1;
}

static int new_socket(struct transport *self) {
    return watched(self, socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/* Finds the link, or creates it: the peer may connect before this rank does. */
static struct link *find_link(struct transport *self, uint32_t peer, uint8_t channel) {
    struct link *link = self->links;
    while (link && (link->peer != peer || link->channel != channel)) link = link->next;
    if (!link && (link = calloc(1, sizeof *link))) {
        link->peer = peer, link->channel = channel, link->outbound = link->inbound = -1;
        link->next = self->links, self->links = link;
    }
    return link;
}

static void close_transport(void *state) {
    struct transport *self = state;
    for (struct link *link; (link = self->links); free(link)) {
        close(link->outbound), close(link->inbound);
        self->links = link->next;
    }
    for (int i = 0; i < MAX_PENDING; i++) close(self->pending[i]);
    close(self->listener), close(self->epoll);
    free(self);
}

static ccl_transport_status open_transport(const ccl_transport_setup *setup, void **state,
                                           ccl_transport_error *error) {
    struct transport *self = *state = calloc(1, sizeof *self);
    if (!self) return refused(error);
    self->setup = setup;
    memset(self->pending, -1, sizeof self->pending);
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    self->listener = new_socket(self);
    struct address *address = &self->address;
    memcpy(address->host, setup->host, sizeof address->host);
    address->name.sun_family = AF_UNIX;
    address->len = sizeof address->name;
    /* Binding with no name makes the kernel pick an abstract address. */
    if (self->listener >= 0 && !bind(self->listener, &address->name, sizeof(sa_family_t)) &&
        !listen(self->listener, SOMAXCONN) &&
        !getsockname(self->listener, &address->name, &address->len)) {
        setup->log(3, "c-unix is listening"); /* NCCL_DEBUG=INFO shows it. */
        return CCL_TRANSPORT_DONE;
    }
    ccl_transport_status status = refused(error);
    close_transport(self);
    return status;
}

static size_t write_address(void *state, uint8_t *address) {
    memcpy(address, &((struct transport *)state)->address, sizeof(struct address));
    return sizeof(struct address);
}

static int32_t reach(void *state, const uint8_t *address, size_t len, ccl_transport_cost *cost) {
    const struct address *own = &((struct transport *)state)->address;
    cost->max_message = MAX_MESSAGE;
    return len == sizeof *own && !memcmp(address, own->host, sizeof own->host);
}

static ccl_transport_status connect_link(void *state, uint32_t peer, uint8_t channel,
                                         const uint8_t *bytes, size_t len, size_t *id,
                                         ccl_transport_error *error) {
    struct transport *self = state;
    struct link *link = find_link(self, peer, channel);
    if (!link || (link->outbound = new_socket(self)) < 0) return refused(error);
    struct address address = {0};
    memcpy(&address, bytes, len == sizeof address ? len : 0);
    ccl_transport_ticket ticket;
    self->setup->ticket(self->setup, peer, channel, &ticket);
    /* A peer that has left may have sent something first, so a failure here is no error yet. */
    if (address.len <= sizeof address.name && !connect(link->outbound, &address.name, address.len))
        send(link->outbound, &ticket, sizeof ticket, MSG_NOSIGNAL);
    *id = (size_t)link;
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status flush(void *state, size_t id, ccl_transport_error *error) {
    struct link *link = (struct link *)id;
    if (link->unsent && send(link->outbound, &link->outgoing, link->unsent, MSG_NOSIGNAL) < 0)
        return errno == EAGAIN ? CCL_TRANSPORT_PENDING : lost(link, error);
    link->unsent = 0;
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status reserve(void *state, size_t id, size_t len, void **slot,
                                    ccl_transport_error *error) {
    *slot = ((struct link *)id)->outgoing.payload;
    return flush(state, id, error);
}

static ccl_transport_status send_message(void *state, size_t id,
                                         const ccl_transport_signature *signature, const void *data,
                                         size_t len, ccl_transport_error *error) {
    struct link *link = (struct link *)id;
    link->outgoing.signature = *signature;
    link->unsent = sizeof *signature + len;
    return flush(state, id, error) < 0 ? CCL_TRANSPORT_PEER_LOST : CCL_TRANSPORT_DONE;
}

static void authenticate(struct transport *self, int *slot) {
    ccl_transport_ticket ticket = {0};
    uint32_t peer;
    uint8_t channel;
    if (*slot < 0 || (recv(*slot, &ticket, sizeof ticket, 0) < 0 && errno == EAGAIN)) return;
    bool is_genuine = self->setup->admit(self->setup, &ticket, &peer, &channel);
    struct link *link = is_genuine ? find_link(self, peer, channel) : NULL;
    if (link && link->inbound < 0) link->inbound = *slot;
    else close(*slot);
    *slot = -1;
}

static ccl_transport_status progress(void *state, ccl_transport_error *error) {
    struct transport *self = state;
    for (int i = 0; i < MAX_PENDING; i++) authenticate(self, &self->pending[i]);
    for (;;) {
        int socket = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (watched(self, socket) < 0 && errno != EAGAIN) return refused(error);
        if (socket < 0) break;
        /* Unauthenticated connections are bounded: a new one evicts the oldest. */
        int *slot = &self->pending[self->accepted++ % MAX_PENDING];
        close(*slot);
        *slot = socket;
        authenticate(self, slot);
    }
    /* A link's failure is reported by the next call on that link. */
    ccl_transport_error later;
    for (struct link *link = self->links; link; link = link->next)
        flush(self, (size_t)link, &later);
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status receive(void *state, size_t id, void *target, size_t target_len,
                                    ccl_transport_arrival *arrival, ccl_transport_error *error) {
    struct link *link = (struct link *)id;
    if (link->inbound < 0) {
        /* Check for a hang-up before accepting, so that no earlier connection is missed. */
        bool is_gone = recv(link->outbound, &(char){0}, 1, 0) >= 0 || errno != EAGAIN;
        if (progress(state, error) < 0) return CCL_TRANSPORT_SYSTEM_ERROR;
        if (link->inbound < 0) return is_gone ? lost(link, error) : CCL_TRANSPORT_PENDING;
    }
    struct packet *packet = &link->incoming;
    if (!link->unreleased) {
        ssize_t len = recv(link->inbound, packet, sizeof *packet, 0);
        if (len < 0 && errno == EAGAIN) return CCL_TRANSPORT_PENDING;
        if (len < (ssize_t)sizeof packet->signature) return lost(link, error);
        link->unreleased = len;
    }
    size_t len = link->unreleased - sizeof packet->signature;
    *arrival = (ccl_transport_arrival){packet->signature, packet->payload, len};
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status release(void *state, size_t id, ccl_transport_error *error) {
    ((struct link *)id)->unreleased = 0;
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status arm(void *state, int32_t *descriptor, ccl_transport_error *error) {
    struct epoll_event events[64];
    *descriptor = ((struct transport *)state)->epoll;
    while (epoll_wait(*descriptor, events, 64, 0) == 64) {}
    return CCL_TRANSPORT_DONE;
}

const ccl_transport_table *ccl_transport_plugin(uint32_t version) {
    static const ccl_transport_table table = {
        .size = sizeof table,
        .version = CCL_TRANSPORT_VERSION,
        .name = "c-unix",
        .open = open_transport,
        .close = close_transport,
        .address = write_address,
        .reach = reach,
        .connect = connect_link,
        .reserve = reserve,
        .send = send_message,
        .receive = receive,
        .release = release,
        .flush = flush,
        .progress = progress,
        .arm = arm,
    };
    return &table;
}
