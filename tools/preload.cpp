#include "preload.hpp"

#include <dlfcn.h>
#include <unistd.h>
#include <warpline/warpline.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "base/parse.hpp"
#include "run/report.hpp"

namespace warpline::tool {
namespace {

namespace fs = std::filesystem;

constexpr int kCommandCannotRun = 126;
constexpr int kCommandNotFound = 127;

/// vLLM opens NCCL by the path in this variable, where others ask the loader for it by name.
constexpr const char* kVllmVariable = "VLLM_NCCL_SO_PATH";

/// Open MPI takes the variables to forward from this one or from -x, and refuses to have both.
constexpr const char* kOpenMpiList = "OMPI_MCA_mca_base_env_list";

std::string variable_or_empty(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// In a build, an installation and a wheel alike, it is in a folder beside libwarpline.
fs::path find_libnccl() {
  Dl_info own{};
  ::dladdr(wpl_version(), &own);  // The text lies in the library.
  fs::path path = fs::canonical(own.dli_fname).parent_path() / "warpline" / "libnccl.so.2";
  if (!fs::exists(path)) {
    throw std::runtime_error(fmt::format(
        "there is no {}; it is built only with the CUDA toolkit, and unless WARPLINE_NCCL is OFF",
        path.string()));
  }
  if (path.string().find_first_of(" :") != std::string::npos) {
    throw std::runtime_error(fmt::format(
        "LD_PRELOAD cannot name '{}', which has a space or a colon; install Warpline elsewhere",
        path.string()));
  }
  return path;
}

/// Returns the file that execvp would run, with its links followed, or an empty path.
fs::path resolve_program(const std::string& name) {
  std::error_code absent;
  if (name.find('/') != std::string::npos) {
    return fs::canonical(name, absent);
  }
  const std::string folders = variable_or_empty("PATH");
  for (const std::string_view folder : wpl::split(folders, ":")) {
    if (const fs::path path = fs::path(folder) / name; ::access(path.c_str(), X_OK) == 0) {
      return fs::canonical(path, absent);
    }
  }
  return {};
}

/// Its launcher is orterun up to version 4, and then a program that is itself called mpirun.
bool is_open_mpi_launcher(const std::string& name) {
  const fs::path program = resolve_program(name);
  return program.filename() == "orterun" || program.filename() == "mpirun.openmpi" ||
         (program.filename() == "mpirun" && fs::exists(program.parent_path() / "ompi_info"));
}

/// Other launchers give all their variables to the ranks on other machines, and Open MPI only those
/// that it is told to. Each program of its command line, after a colon, needs telling again.
std::vector<std::string> with_forwarding(std::span<char*> command) {
  const std::string ours = fmt::format("LD_PRELOAD;{}", kVllmVariable);
  std::vector<std::string> words(command.begin(), command.end());
  if (const auto option = std::ranges::find(words, "mca_base_env_list"); words.end() - option > 1) {
    option[1] += ";" + ours;
  } else if (const std::string list = variable_or_empty(kOpenMpiList); !list.empty()) {
    ::setenv(kOpenMpiList, (list + ";" + ours).c_str(), 1);
  } else {
    for (std::size_t i = 0; i < words.size(); ++i) {
      if (i == 0 || words[i] == ":") {
        words.insert(words.begin() + i + 1, {"-x", "LD_PRELOAD", "-x", kVllmVariable});
      }
    }
  }
  return words;
}

}  // namespace

int preload(const std::string& library, std::span<char*> command) {
  if (wpl::normalise(library) != "nccl") {
    throw std::runtime_error(
        fmt::format("'{}' cannot be preloaded; try: warpline preload nccl COMMAND...", library));
  }
  if (command.empty()) {
    throw std::runtime_error("there is no command; try: warpline preload nccl COMMAND...");
  }
  // It goes first, since the first library that has a symbol provides it.
  const std::string path = find_libnccl();
  const std::string others = variable_or_empty("LD_PRELOAD");
  ::setenv("LD_PRELOAD", (others.empty() ? path : path + ":" + others).c_str(), 1);
  ::setenv(kVllmVariable, path.c_str(), 1);
  std::vector<std::string> words = is_open_mpi_launcher(command.front())
                                       ? with_forwarding(command)
                                       : std::vector<std::string>(command.begin(), command.end());
  std::vector<char*> arguments;
  for (std::string& word : words) {
    arguments.push_back(word.data());
  }
  arguments.push_back(nullptr);
  ::execvp(arguments.front(), arguments.data());
  const int cause = errno;
  report("cannot run '{}': {}", words.front(), std::strerror(cause));
  return cause == ENOENT ? kCommandNotFound : kCommandCannotRun;
}

}  // namespace warpline::tool
