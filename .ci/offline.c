// Preloaded, it fails every connection that would leave the machine.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>

int connect(int socket, const struct sockaddr* address, socklen_t size) {
  const struct sockaddr_in* v4 = (const void*)address;
  const struct sockaddr_in6* v6 = (const void*)address;
  if ((address->sa_family == AF_INET && ntohl(v4->sin_addr.s_addr) >> 24 != IN_LOOPBACKNET) ||
      (address->sa_family == AF_INET6 && !IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr))) {
    errno = ENETUNREACH;
    return -1;
  }
  int (*next)(int, const struct sockaddr*, socklen_t) = dlsym(RTLD_NEXT, "connect");
  return next(socket, address, size);
}
