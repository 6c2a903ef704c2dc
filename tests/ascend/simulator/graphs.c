/* Which stream is capturing, so that torch-npu's allocator gives a graph its own pool. graphs.py does the rest.
 * build.py appends this file to cann.c.
 */
static _Atomic intptr_t capturing_stream, capturing_model;

int aclmdlRICaptureBegin(intptr_t stream) { capturing_stream = stream, capturing_model = ++handles; return OK; }
int aclmdlRICaptureEnd(intptr_t stream, intptr_t *model) { capturing_stream = 0, *model = capturing_model; return OK; }
int aclmdlRICaptureTaskGrpEnd(intptr_t stream, intptr_t *group) { *group = ++handles; return OK; }
int aclmdlRIGetId(intptr_t model, uint32_t *id) { *id = model; return OK; }

int aclmdlRICaptureGetInfo(intptr_t stream, int *is_active, intptr_t *model) {
    *is_active = stream && stream == capturing_stream;
    if (model && *is_active) *model = capturing_model;
    return OK;
}

int aclmdlRICaptureTaskGrpBegin(void) { return OK; }
int aclmdlRICaptureTaskUpdateBegin(void) { return OK; }
int aclmdlRICaptureTaskUpdateEnd(void) { return OK; }
int aclmdlRIExecuteAsync(void) { return OK; }
int aclmdlRIDestroy(void) { return OK; }
int aclrtSetStreamAttribute(void) { return OK; }
