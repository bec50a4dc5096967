// Holds a SIGTERM that would kill the process until the hub has written the job's files.
//
// It is not a Python handler, which the program could see, and which would never run in a process
// that is stuck in a collective. A program's own handler simply replaces it.
#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <cstring>

#include "python.h"

namespace {

constexpr int kWaitSeconds = 10;

struct {
  sockaddr_un address = {AF_UNIX, {}};
  socklen_t length = 0;
  pid_t leader = 0;  // the process that tells it
} hub;

// Calls only what is safe in a signal handler. obsrt/hub/link/wire.py describes the message.
void tell_hub_and_die(int) {
  if (getpid() == hub.leader) {
    constexpr char kMessage[] = R"({"do": "die", "rank": "", "parent": 0})";
    const timeval wait{kWaitSeconds, 0};
    const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &wait, sizeof wait);
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof wait);
    char answer;
    if (connect(connection, reinterpret_cast<sockaddr*>(&hub.address), hub.length) == 0 &&
        send(connection, kMessage, sizeof kMessage - 1, MSG_NOSIGNAL) > 0) {
      recv(connection, &answer, 1, 0);
    }
  }
  signal(SIGTERM, SIG_DFL);
  raise(SIGTERM);
}

}  // namespace

// Tells the hub at this address of a SIGTERM before it takes effect. Null undoes that.
OBSRT_EXPORT void obsrt_hold_sigterm(const char* address) {
  struct sigaction action;
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler == tell_hub_and_die) {
    signal(SIGTERM, action.sa_handler = SIG_DFL);
  }
  // Process 1 ignores a signal that it does not handle, and has to go on doing so.
  if (!address || action.sa_handler != SIG_DFL || getpid() == 1) return;
  std::strncpy(hub.address.sun_path + 1, address, sizeof hub.address.sun_path - 2);
  hub.length = offsetof(sockaddr_un, sun_path) + 1 + std::strlen(hub.address.sun_path + 1);
  hub.leader = getpid();
  action = {};
  action.sa_handler = tell_hub_and_die;
  sigfillset(&action.sa_mask);
  sigaction(SIGTERM, &action, nullptr);
}
