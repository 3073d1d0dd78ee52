/* An NVTX tool that writes what it is told to stderr, as "nvtx PID EVENT TEXT". */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <unistd.h>

static int note(const char* event, const char* text) {
  return fprintf(stderr, "nvtx %d %s %s\n", getpid(), event, text);
}

static nvtxDomainHandle_t create(const char* name) {
  static char domain;
  note("domain", name);
  return (nvtxDomainHandle_t)&domain;
}

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* event) {
  return note("push", event->message.ascii);
}

static int pop(nvtxDomainHandle_t domain) { return note("pop", "-"); }

static void mark(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* event) {
  note("mark", event->message.ascii);
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const NvtxExportTableCallbacks* callbacks = export_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table = NULL;
  unsigned size = 0;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) {
    return 0;
  }
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  *table[NVTX_CBID_CORE2_DomainMarkEx] = (NvtxFunctionPointer)mark;
  return 1;
}
