"""One worker's process: it joins the process group and trains."""
