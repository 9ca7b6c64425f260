"""`t2g doctor`: a short job, under the real launcher, whose workers check their nodes."""
