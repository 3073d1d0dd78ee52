/* Some of libmp's programs include this header and use nothing of it. libgdsync's gds_ calls are
 * not provided. */
#ifndef WARPLINE_GDSYNC_H
#define WARPLINE_GDSYNC_H
#endif
