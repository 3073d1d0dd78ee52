// Finds and ends the processes below this one, however deep and in whatever session.
#pragma once

#include <initializer_list>

namespace warpline::tool {

/// Makes orphans below this process its children, where they would otherwise go to init.
void adopt_orphans();

/// Whether any child exists, running or yet to be reaped.
bool has_children();

/// Returns whether any took a signal: those of another user refuse.
bool signal_descendants(std::initializer_list<int> signals);

/// Kills and reaps them, with any that they fork meanwhile. The caller has SIGCHLD blocked.
void kill_descendants();

}  // namespace warpline::tool
