// Preloaded into the programs under test. It fails, or kills the process at, a chosen change to
// the store, and sets the clock back. The test steers it through a file that all of them map.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

// The order is that of `Knob` in mod.rs.
static struct {
    int64_t countdown; // The call that takes this from 1 to 0 is struck.
    int64_t error;     // 0 kills instead.
    int64_t stepped_at, stepped_by;
} *knobs;
static const char *store;

#define SECOND 1000000000
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

__attribute__((constructor)) static void start(void) {
    store = getenv("SHIM_STORE");
    int fd = open(getenv("SHIM_KNOBS"), O_RDWR | O_CLOEXEC);
    knobs = mmap(NULL, sizeof *knobs, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (knobs == MAP_FAILED) abort();
    close(fd);
}

static int armed(void) { return knobs && __atomic_load_n(&knobs->countdown, __ATOMIC_SEQ_CST) > 0; }

static int strikes_path(const char *path) {
    if (!armed() || strncmp(path, store, strlen(store)) || strstr(path, "daemon.log")) return 0;
    return __atomic_fetch_sub(&knobs->countdown, 1, __ATOMIC_SEQ_CST) == 1;
}

static int strikes(int fd) {
    char link[32], path[PATH_MAX] = "";
    if (!armed()) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strikes_path(path);
}

static int strike(void) {
    if (!knobs->error) kill(getpid(), SIGKILL);
    errno = knobs->error;
    return -1;
}

// A write that is struck is torn: about half of it arrives. A kill ends it between two pages.
static size_t torn(size_t len, off64_t at) {
    off64_t end = knobs->error ? at + len / 2 : (at + len / 2) / 4096 * 4096;
    return end > at ? end - at : 0;
}

ssize_t write(int fd, const void *bytes, size_t len) {
    return strikes(fd) ? REAL(write)(fd, bytes, torn(len, 0)), strike() : REAL(write)(fd, bytes, len);
}

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t at) {
    return strikes(fd) ? REAL(pwrite64)(fd, bytes, torn(len, at), at), strike() : REAL(pwrite64)(fd, bytes, len, at);
}

ssize_t pwrite(int fd, const void *bytes, size_t len, off_t at) { return pwrite64(fd, bytes, len, at); }
int fsync(int fd) { return strikes(fd) ? strike() : REAL(fsync)(fd); }
int fdatasync(int fd) { return strikes(fd) ? strike() : REAL(fdatasync)(fd); }
int ftruncate64(int fd, off64_t len) { return strikes(fd) ? strike() : REAL(ftruncate64)(fd, len); }
int rename(const char *from, const char *to) { return strikes_path(to) ? strike() : REAL(rename)(from, to); }
int unlink(const char *path) { return strikes_path(path) ? strike() : REAL(unlink)(path); }
int unlinkat(int dir, const char *name, int flags) { return strikes(dir) ? strike() : REAL(unlinkat)(dir, name, flags); }

// Stands in for an SELinux policy that lets nobody set a label.
static int is_label(const char *name) { return !strcmp(name, "security.selinux") && (errno = EACCES); }

int setxattr(const char *path, const char *name, const void *value, size_t len, int flags) {
    return is_label(name) ? -1 : REAL(setxattr)(path, name, value, len, flags);
}

int fsetxattr(int fd, const char *name, const void *value, size_t len, int flags) {
    return is_label(name) ? -1 : REAL(fsetxattr)(fd, name, value, len, flags);
}

// The machine's clock stays as it is, so the times that the kernel puts on files are moved too.
static int64_t shown(int64_t seconds, int64_t nanos) {
    int stepped = knobs && knobs->stepped_at && seconds * SECOND + nanos >= knobs->stepped_at;
    return stepped ? seconds - knobs->stepped_by : seconds;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    static __typeof__(&clock_gettime) real;
    if (!real) real = REAL(clock_gettime);
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) time->tv_sec = shown(time->tv_sec, time->tv_nsec);
    return result;
}

int statx(int dir, const char *path, int flags, unsigned mask, struct statx *meta) {
    int result = REAL(statx)(dir, path, flags, mask, meta);
    if (result == 0) {
        struct statx_timestamp *times[] = {&meta->stx_btime, &meta->stx_ctime, &meta->stx_mtime};
        for (int i = 0; i < 3; i++) times[i]->tv_sec = shown(times[i]->tv_sec, times[i]->tv_nsec);
    }
    return result;
}
