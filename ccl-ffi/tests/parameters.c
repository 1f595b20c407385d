/* The calls that read settings, and the one for encryption. */

#include "harness.h"

static ncclParamHandle_t bound(const char* key) {
    ncclParamHandle_t handle;
    OK(ncclParamBind(&handle, key));
    return handle;
}

static int64_t number(const char* key) {
    int64_t value;
    OK(ncclParamGetI64(bound(key), &value));
    return value;
}

static bool has_text(const char* key, const char* wanted) {
    const char *by_key, *by_handle;
    int length;
    OK(ncclParamGetParameter(key, &by_key, &length));
    OK(ncclParamGetStr(bound(key), &by_handle));
    return !strcmp(by_key, wanted) && !strcmp(by_handle, wanted) && length == (int)strlen(wanted);
}

TEST_ON(HOST_ONLY, parameters_have_the_values_in_force, 1) {
    FILE* file = fopen(temporary("ccl.toml"), "w");
    CHECK(file && fputs("ib_timeout = 18\nib_sl = 3\npeer_timeout = 2.5\n", file) > 0);
    fclose(file);
    setenv("CCL_CONFIG", temporary("ccl.toml"), true);
    setenv("NCCL_IB_SL", "0x5", true);
    setenv("NCCL_IB_RETRY_CNT", "99", true);
    setenv("NCCL_MAX_NCHANNELS", "4", true);
    setenv("CCL_REPRODUCIBLE", "Yes", true);
    setenv("NCCL_CTA_POLICY", "efficiency|ZERO", true);
    setenv("CCL_SECRET", "sesame", true);
    EQUAL(number("NCCL_IB_TIMEOUT"), 18);
    EQUAL(number("NCCL_IB_SL"), 5);
    EQUAL(number("NCCL_IB_RETRY_CNT"), 7);
    EQUAL(number("NCCL_MAX_CTAS"), 4);
    EQUAL(number("NCCL_MIN_CTAS"), -1);
    EQUAL(number("ccl_reproducible"), 1);
    EQUAL(number("NCCL_CTA_POLICY"), 3);
    EQUAL(number("CCL_LATE_WARNING"), 60);
    CHECK(has_text("CCL_PEER_TIMEOUT", "2.5") && has_text("NCCL_SOCKET_IFNAME", "lo"));
    CHECK(has_text("NCCL_IB_SL", "5") && has_text("NCCL_COMM_ID", ""));
    CHECK(has_text("CCL_SECRET", "(hidden)"));

    /* Beside the tree, one channel asks for an order of summation and limits nothing. */
    setenv("NCCL_ALGO", "Tree", true), setenv("NCCL_MAX_NCHANNELS", "1", true);
    EQUAL(number("NCCL_MAX_CTAS"), -1);

    const char** keys;
    int count;
    OK(ncclParamGetAllParameterKeys(&keys, &count));
    capture_output();
    ncclParamDumpAll();
    CONTAINS(captured(), "\nNCCL_IB_TIMEOUT=18\n");
    CHECK(count > 50 && !strstr(captured(), "sesame"));
    for (int i = 0; i < count; i++) CONTAINS(captured(), keys[i]), bound(keys[i]);

    setenv("CCL_TIMEOUT", "soon", true);
    int64_t value;
    FAILS(ncclParamGetI64(bound("NCCL_IB_SL"), &value), ncclInvalidUsage, "CCL_TIMEOUT");
}

/* The getter gives `most`, and refuses the next number. */
#define HOLDS_UP_TO(suffix, type, most, next)                                     \
    do {                                                                          \
        type value;                                                               \
        setenv("CCL_LATE_WARNING", #most, true);                                  \
        OK(ncclParamGet##suffix(bound("CCL_LATE_WARNING"), &value));              \
        EQUAL(value, most);                                                       \
        setenv("CCL_LATE_WARNING", #next, true);                                  \
        REFUSED(ncclParamGet##suffix(bound("CCL_LATE_WARNING"), &value), #next); \
    } while (false)

TEST_ON(HOST_ONLY, parameters_are_refused_where_they_do_not_fit, 1) {
    HOLDS_UP_TO(I8, int8_t, 127, 128);
    HOLDS_UP_TO(U8, uint8_t, 255, 256);
    HOLDS_UP_TO(I16, int16_t, 32767, 32768);
    HOLDS_UP_TO(U16, uint16_t, 65535, 65536);
    HOLDS_UP_TO(I32, int32_t, 2147483647, 2147483648);
    HOLDS_UP_TO(U32, uint32_t, 4294967295, 4294967296);
    HOLDS_UP_TO(U64, uint64_t, 4294967296, 0.5);
    uint64_t wide;
    REFUSED(ncclParamGetU64(bound("NCCL_MIN_CTAS"), &wide), "is -1");
    REFUSED(ncclParamGetU64(bound("NCCL_SOCKET_IFNAME"), &wide), "no whole number");
    REFUSED(ncclParamGetU64((ncclParamHandle_t)&wide, &wide), "ncclParamBind");
    REFUSED(ncclParamGetU64(NULL, &wide), "ncclParamBind");
    REFUSED(ncclParamGetU64(bound("NCCL_IB_PKEY"), NULL), "NULL");

    char bytes[4] = "...";
    int length;
    REFUSED(ncclParamGet(bound("NCCL_SOCKET_IFNAME"), bytes, 2, &length), "give it 3");
    REFUSED(ncclParamGet(bound("NCCL_IB_TIMEOUT"), bytes, -1, &length), "give it 8");
    CHECK(length == 0 && !strcmp(bytes, "..."));
    OK(ncclParamGet(bound("NCCL_SOCKET_IFNAME"), bytes, 3, &length));
    CHECK(length == 3 && !strcmp(bytes, "lo"));
    OK(ncclParamGet(bound("NCCL_IB_TIMEOUT"), &wide, sizeof wide, &length));
    CHECK(length == 8 && wide == 20);

    ncclParamHandle_t handle;
    const char* text = "";
    REFUSED(ncclParamBind(&handle, NULL), "NULL");
    REFUSED(ncclParamBind(&handle, "NCCL_NVLS_ENABLE"), "NCCL_NVLS_ENABLE");
    REFUSED(ncclParamGetParameter("HOME", &text, &length), "HOME");
    CHECK(text == NULL && length == 0);
}

TEST_ON(HOST_ONLY, only_plain_text_can_be_asked_for, 1) {
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    OK(ncclSetEncryption(NULL));
    OK(ncclSetEncryption(&config));
    config.mode = NCCL_ENCRYPTION_MODE_PSK, config.psk = "0123456789abcdef0123456789abcdef";
    FAILS(ncclSetEncryption(&config), ncclInvalidUsage, "ccl cannot encrypt");
    config.mode = 2;
    REFUSED(ncclSetEncryption(&config), "mode is 2");
    config.magic = 0;
    REFUSED(ncclSetEncryption(&config), "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
}
