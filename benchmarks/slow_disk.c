/* With LD_PRELOAD, gives a process a disk of SLOW_DISK_MB_S megabytes a second for the files below SLOW_DISK.
   Reads and writes share that rate. A file is read from the disk once, and then comes from the cache. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { ino_t inode; struct timespec written; off_t cached; } files[4096];
static double free_at;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static ssize_t charge(int descriptor, ssize_t bytes, int is_read, double began) {
    struct stat file;
    char link[32], path[4096] = {0}, *root = getenv("SLOW_DISK");
    if (bytes <= 0 || fstat(descriptor, &file) || !S_ISREG(file.st_mode)) return bytes;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, root, strlen(root))) return bytes;
    pthread_mutex_lock(&lock);
    off_t moved = bytes;
    if (is_read) {
        __auto_type known = &files[file.st_ino % 4096];
        if (known->inode != file.st_ino || memcmp(&known->written, &file.st_mtim, sizeof file.st_mtim))
            known->inode = file.st_ino, known->written = file.st_mtim, known->cached = 0;
        if (moved > file.st_size - known->cached) moved = file.st_size - known->cached;
        known->cached += moved;
    }
    /* The disk works on while the process computes, as far as 50 ms of read-ahead or write-back go. */
    if (free_at < began - 0.05) free_at = began - 0.05;
    double until = free_at += moved / (atof(getenv("SLOW_DISK_MB_S")) * 1e6);
    pthread_mutex_unlock(&lock);
    if (moved && (until -= now()) > 0) usleep(until * 1e6);
    return bytes;
}

#define SLOW(name, is_read, parameters, arguments)                   \
    ssize_t name parameters {                                        \
        static ssize_t(*real) parameters;                            \
        if (!real) real = dlsym(RTLD_NEXT, #name);                   \
        double began = now();                                        \
        return charge(descriptor, real arguments, is_read, began);   \
    }

SLOW(read, 1, (int descriptor, void *data, size_t size), (descriptor, data, size))
SLOW(write, 0, (int descriptor, const void *data, size_t size), (descriptor, data, size))
