#include "transport/verbs/domains.hpp"

namespace wpl::verbs {

Domains::Domains(const Settings& settings, Accelerator* gpus)
    : accelerator(gpus), log(settings.log), ports_(open_ports(settings, current_gpu())) {
  for (const Port& port : ports_) {
    domains_.emplace_back(port, domains_.size());
  }
}

std::string Domains::current_gpu() const {
  return accelerator != nullptr ? accelerator->current_bus_id() : "";
}

const std::vector<std::size_t>& Domains::nearest() {
  const std::string gpu = ports_.size() > 1 ? current_gpu() : "";
  const std::lock_guard lock(mutex_);
  auto known = nearest_.find(gpu);
  if (known == nearest_.end()) {
    known = nearest_.emplace(gpu, nearest_ports(ports_, gpu, log)).first;
  }
  return known->second;
}

}  // namespace wpl::verbs
