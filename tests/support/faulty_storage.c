/* A preloaded library that makes one folder fail, lag or stall. faulty_storage.py builds and steers it.
 *
 * FAULTY_STORAGE_ROOT is the folder. FAULTY_STORAGE_CONTROL is another, which holds:
 *   count   the number of calls so far, by all processes, in 8 bytes
 *   calls   if it exists, gets a line for each call: NUMBER PID HOST OPERATION PATH
 *   rules   a line for each fault, with tabs between: KIND AMOUNT FIRST LAST OPERATIONS PATH HOST
 *
 * KIND is error (AMOUNT is the errno), delay (microseconds) or stall (until the rule has gone). A rule holds
 * for the calls numbered FIRST to LAST. PATH is a part of a path, !HOST is every other host, and * is any.
 * Calls that libc makes inside itself, such as stdio's reads and writes, are not seen.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define STALL_MICROSECONDS 100000

static char root[PATH_MAX], rules_file[PATH_MAX], calls_file[PATH_MAX];
static long long *count;

/* Our own files are reached by system call, so that we do not intercept ourselves. */
static int open_own(const char *path, int flags) {
    return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC);
}

__attribute__((constructor)) static void start(void) {
    const char *folder = getenv("FAULTY_STORAGE_ROOT"), *control = getenv("FAULTY_STORAGE_CONTROL");
    char count_file[PATH_MAX];
    if (!folder || !control) return;
    snprintf(root, sizeof root, "%s", folder);
    snprintf(rules_file, sizeof rules_file, "%s/rules", control);
    snprintf(calls_file, sizeof calls_file, "%s/calls", control);
    snprintf(count_file, sizeof count_file, "%s/count", control);
    int file = open_own(count_file, O_RDWR);
    if (file < 0) return;
    void *shared = mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    syscall(SYS_close, file);
    if (shared != MAP_FAILED) count = shared;
}

static void pause_for(long microseconds) {
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (nanosleep(&left, &left) && errno == EINTR) continue;
}

/* Writes out the path that `name` means beside `descriptor`. Returns whether it lies under the root. */
static bool resolve(int descriptor, const char *name, char *path, size_t size) {
    long length = 0;
    if (*name != '/') {
        char link[32] = "/proc/self/cwd";
        if (descriptor != AT_FDCWD) snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        length = syscall(SYS_readlinkat, AT_FDCWD, link, path, size - 2);
        if (length < 0) return false;
        if (*name) path[length++] = '/';
    }
    snprintf(path + length, size - length, "%s", name);
    size_t end = strlen(root);
    return !strncmp(path, root, end) && (path[end] == '/' || !path[end]);
}

static void record(long long number, const char *host, const char *operation, const char *path) {
    char line[PATH_MAX + 256];
    int file = open_own(calls_file, O_WRONLY | O_APPEND);
    if (file < 0) return;
    int length = snprintf(line, sizeof line, "%lld %d %s %s %s\n", number, getpid(), host, operation, path);
    syscall(SYS_write, file, line, length);
    syscall(SYS_close, file);
}

static bool holds_on(const char *wanted, const char *host) {
    if (*wanted == '!') return strcmp(wanted + 1, host);
    return *wanted == '*' || !strcmp(wanted, host);
}

/* Returns the errno that the call fails with, 0 if it goes ahead, or -1 if it is stalled. */
static int apply_rules(long long number, const char *host, const char *operation, const char *path) {
    char text[2048], *rest;
    int file = open_own(rules_file, O_RDONLY);
    if (file < 0) return 0;
    long length = syscall(SYS_read, file, text, sizeof text - 1);
    syscall(SYS_close, file);
    text[length > 0 ? length : 0] = 0;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char kind[8], operations[64], part[256], where[64];
        long long amount, first, last;
        const char *format = "%7s %lld %lld %lld %63s %255[^\t] %63s";
        if (sscanf(line, format, kind, &amount, &first, &last, operations, part, where) != 7) continue;
        if (number < first || number > last || !holds_on(where, host)) continue;
        if (*operations != '*' && !strstr(operations, operation)) continue;
        if (*part != '*' && !strstr(path, part)) continue;
        if (!strcmp(kind, "error")) return amount;
        if (!strcmp(kind, "stall")) return -1;
        pause_for(amount);
    }
    return 0;
}

/* Counts a call and holds it up as the rules say. If it is to fail, sets errno. */
static bool fails(const char *operation, int descriptor, const char *name) {
    char path[PATH_MAX], host[64] = "";
    int before = errno, error = 0;
    if (count && resolve(descriptor, name ? name : "", path, sizeof path)) {
        long long number = __atomic_add_fetch(count, 1, __ATOMIC_SEQ_CST);
        gethostname(host, sizeof host - 1);
        record(number, host, operation, path);
        while ((error = apply_rules(number, host, operation, path)) < 0) pause_for(STALL_MICROSECONDS);
    }
    errno = error ? error : before;
    return error;
}

#define FORWARD(function, operation, descriptor, name, failure, ...) \
    static __typeof__(function) *real;                               \
    if (!real) real = dlsym(RTLD_NEXT, #function);                   \
    return fails(operation, descriptor, name) ? failure : real(__VA_ARGS__)

#define BY_PATH(function, operation, ...) FORWARD(function, operation, AT_FDCWD, path, -1, __VA_ARGS__)
#define BESIDE(function, operation, ...) FORWARD(function, operation, fd, path, -1, __VA_ARGS__)
#define BY_FD(function, operation, ...) FORWARD(function, operation, fd, "", -1, __VA_ARGS__)

#define TAKE_MODE                 \
    va_list more;                 \
    va_start(more, flags);        \
    int mode = va_arg(more, int); \
    va_end(more)

typedef const char *Path;

int open(Path path, int flags, ...) { TAKE_MODE; BY_PATH(open, "open", path, flags, mode); }
int open64(Path path, int flags, ...) { TAKE_MODE; BY_PATH(open64, "open", path, flags, mode); }
int openat(int fd, Path path, int flags, ...) { TAKE_MODE; BESIDE(openat, "open", fd, path, flags, mode); }
int openat64(int fd, Path path, int flags, ...) { TAKE_MODE; BESIDE(openat64, "open", fd, path, flags, mode); }

int stat(Path path, struct stat *out) { BY_PATH(stat, "stat", path, out); }
int stat64(Path path, struct stat64 *out) { BY_PATH(stat64, "stat", path, out); }
int lstat(Path path, struct stat *out) { BY_PATH(lstat, "stat", path, out); }
int lstat64(Path path, struct stat64 *out) { BY_PATH(lstat64, "stat", path, out); }
int fstatat64(int fd, Path path, struct stat64 *out, int how) { BESIDE(fstatat64, "stat", fd, path, out, how); }
int access(Path path, int mode) { BY_PATH(access, "stat", path, mode); }
int chdir(Path path) { BY_PATH(chdir, "stat", path); }

DIR *opendir(Path path) { FORWARD(opendir, "list", AT_FDCWD, path, NULL, path); }
DIR *fdopendir(int fd) { FORWARD(fdopendir, "list", fd, "", NULL, fd); }

int mkdir(Path path, mode_t mode) { BY_PATH(mkdir, "change", path, mode); }
int rmdir(Path path) { BY_PATH(rmdir, "change", path); }
int rename(Path path, Path to) { BY_PATH(rename, "change", path, to); }
int link(Path from, Path path) { BY_PATH(link, "change", from, path); }
int linkat(int at, Path from, int fd, Path path, int how) { BESIDE(linkat, "change", at, from, fd, path, how); }
int symlink(Path target, Path path) { BY_PATH(symlink, "change", target, path); }
int unlink(Path path) { BY_PATH(unlink, "change", path); }
int unlinkat(int fd, Path path, int how) { BESIDE(unlinkat, "change", fd, path, how); }
int utimensat(int fd, Path path, const struct timespec times[2], int how) {
    BESIDE(utimensat, "change", fd, path, times, how);
}

ssize_t read(int fd, void *data, size_t size) { BY_FD(read, "read", fd, data, size); }
ssize_t pread64(int fd, void *data, size_t size, off64_t at) { BY_FD(pread64, "read", fd, data, size, at); }
ssize_t write(int fd, const void *data, size_t size) { BY_FD(write, "write", fd, data, size); }
int fsync(int fd) { BY_FD(fsync, "sync", fd); }
int fdatasync(int fd) { BY_FD(fdatasync, "sync", fd); }
