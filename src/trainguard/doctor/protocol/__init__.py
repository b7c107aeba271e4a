"""How the doctor's ranks exchange steps and results through the job's store."""
