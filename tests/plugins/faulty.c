/* The example plugin, with the change to its table that MUTATION makes. */
#define ccl_transport_plugin working_plugin
#include "../../examples/c-plugin/unix_socket.c"
#undef ccl_transport_plugin

ccl_transport_status no_fabric(const ccl_transport_setup *setup, void **state,
                               ccl_transport_error *error) {
    strcpy(error->problem, "the fabric is switched off");
    return CCL_TRANSPORT_UNAVAILABLE;
}

/* The table is refused, so nothing calls them. */
#define ALL_DIRECT_FUNCTIONS                                                                \
    table.direct = (void *)abort, table.connect_direct = (void *)abort,                     \
    table.post_send = (void *)abort, table.post_receive = (void *)abort,                    \
    table.test_send = (void *)abort, table.test_receive = (void *)abort

const ccl_transport_table *ccl_transport_plugin(uint32_t version) {
    static ccl_transport_table table;
    table = *working_plugin(version);
    MUTATION;
    return &table;
}
