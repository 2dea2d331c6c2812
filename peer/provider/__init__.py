"""The seller's side: advertise, bid, host, meter, claim."""
