#!/bin/sh
# The platform is named, so that an image for a GPU fails rather than serve from the CPU.
# Flags that come later win.
exec manyrail serve --host 0.0.0.0 --platform "$IMAGE_PLATFORM" "$@"
