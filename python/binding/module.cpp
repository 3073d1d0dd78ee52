#include "module.hpp"

NB_MODULE(_core, module) {
  using namespace binding;
  nb::set_leak_warnings(false);  // Daemon threads and unfinished operations hold objects at exit.

  module.attr("__version__") = wpl_version();
  module.attr("ANY_SOURCE") = WPL_ANY_SOURCE;
  module.attr("ANY_TAG") = kAnyTag;

  bind_dlpack(module);
  bind_reaper(module);
  bind_status(module);
  bind_requests(module);
  bind_regions(module);
  bind_layouts(module);
  CommClass comm(module, "Comm", nb::is_weak_referenceable(), nb::is_final(),
                 "A group of ranks with a tag space of its own. warpline.init() makes one.\n\n"
                 "Any number of threads may use it at once. As a context manager, it closes "
                 "itself, and tells its peers of an exception that has ended the block.");
  bind_comm_lifetime(module, comm);
  bind_messages(comm);
  bind_collectives(comm);
  bind_words(comm);
  bind_port(comm);
  bind_queries(module, comm);
  bind_windows(module, comm);
  bind_channels(module);
  bind_groups(module);
  bind_batches(module);
}
