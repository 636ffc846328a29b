from longseq.cli.main import run

run()
