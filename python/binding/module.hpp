// The parts of the module warpline._core.
#pragma once

#include "comm.hpp"

namespace binding {

using CommClass = nb::class_<Comm>;

/// The keyword arguments that many methods end with.
inline auto optional_arg(const char* keyword) { return nb::arg(keyword).none() = nb::none(); }
inline auto timeout_arg() { return optional_arg("timeout"); }
inline auto max_sms_arg() { return optional_arg("max_sms"); }
inline auto stream_arg() { return optional_arg("stream"); }

void bind_dlpack(nb::module_& module);
void bind_reaper(nb::module_& module);
void bind_status(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_regions(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_comm_lifetime(nb::module_& module, CommClass& comm);
void bind_messages(CommClass& comm);
void bind_collectives(CommClass& comm);
void bind_words(CommClass& comm);
void bind_port(CommClass& comm);
void bind_queries(nb::module_& module, CommClass& comm);
void bind_windows(nb::module_& module, CommClass& comm);
void bind_channels(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_batches(nb::module_& module);

}  // namespace binding
