#include "sys/exit_status.hpp"

#include <fstream>
#include <sstream>
#include <string>

namespace wpl {

// The fields are numbered as in proc(5). The second, the program's name, may hold any character.
bool is_exiting_with_success(pid_t process) {
  constexpr int kExitCodeField = 52;
  std::string all;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), all, '\0');
  std::istringstream fields(all.substr(all.rfind(')') + 1));
  std::string field;
  for (int number = 3; number <= kExitCodeField; ++number) {
    fields >> field;
  }
  return fields && field == "0";
}

}  // namespace wpl
